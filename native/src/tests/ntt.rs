use super::*;
use crate::ntt::{Ntt, reverse_bits};

const INPUT_LIMIT: f64 = (1u64 << 51) as f64;

/// Entry `i` of the transform, by Horner's rule.
fn evaluate(q: Modulus, root: u128, coefficients: &[u128], i: usize) -> u128 {
    let prime = u128::from(q.prime);
    let point = (0..=2 * reverse_bits(i, coefficients.len())).fold(1, |power, _| power * root % prime);
    coefficients.iter().rev().fold(0, |value, coefficient| (value * point + coefficient) % prime)
}

#[test]
fn forward_evaluates_at_the_odd_powers_of_the_root_even_for_residues_of_a_larger_prime() {
    for degree in [16, 32, 64, 128, 1024, 2048, 4096, 8192] {
        let entries: Vec<_> = (0..degree).step_by(if degree > 128 { degree / 16 + 1 } else { 1 }).collect();
        for q in moduli(degree) {
            let (ntt, root) = (Ntt::new(q, degree), residue(q, q.root_of_unity(2 * degree as u64)));
            for limit in [reduced_limit(q), INPUT_LIMIT] {
                for mut values in Draws::new().hard_cases(limit, degree) {
                    let coefficients = residues(q, &values);
                    ntt.forward(&mut values);
                    let sampled: Vec<_> = entries.iter().map(|&i| values[i]).collect();
                    assert_reduced_to(q, &sampled, entries.iter().map(|&i| evaluate(q, root, &coefficients, i)));
                }
            }
        }
    }
}

#[test]
fn each_direction_undoes_the_other() {
    for degree in [16, 32, 2048, 4096, 32768, 65536] {
        let chosen = moduli(degree);
        for q in chosen.iter().copied().filter(|q| degree <= 4096 || ![49, 33, 25].contains(&q.bits())) {
            let (ntt, factor) = (Ntt::new(q, degree), -reduced_limit(q));
            for original in Draws::new().hard_cases(reduced_limit(q), degree) {
                let mut values = original.clone();
                ntt.inverse(&mut values, factor);
                assert!(values.iter().all(|x| x.abs() <= reduced_limit(q)));
                ntt.forward(&mut values);
                assert_reduced_to(q, &values, original.iter().map(|&x| product(q, x, factor)));
            }
            for original in Draws::new().hard_cases(INPUT_LIMIT, degree) {
                let mut values = original.clone();
                ntt.forward(&mut values);
                ntt.inverse(&mut values, 1.0);
                assert_reduced_to(q, &values, residues(q, &original));
            }
        }
    }
}

#[test]
fn vector_paths_give_the_very_doubles_of_the_scalar_one() {
    for degree in [16, 32, 4096, 8192] {
        for q in moduli(degree) {
            let both = [Modulus::new(q.prime, Arch::Scalar), q].map(|q| Ntt::new(q, degree));
            for values in Draws::new().hard_cases(reduced_limit(q), degree) {
                let [scalar, vector] = both.each_ref().map(|ntt| {
                    let (mut forward, mut inverse) = (values.clone(), values.clone());
                    ntt.forward(&mut forward);
                    ntt.inverse(&mut inverse, 3.0);
                    (forward, inverse)
                });
                assert!(scalar == vector, "degree {degree}, {q:?}");
            }
        }
    }
}
