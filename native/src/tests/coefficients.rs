use super::*;
use crate::coefficients::{add_multiple, substitute, tweak};
use crate::ntt::reverse_bits;

const DEGREE: usize = 16;

/// Adds `X^power · value` to a polynomial.
fn add_term(polynomial: &mut [i128], power: usize, value: f64) {
    polynomial[power % DEGREE] += if (power / DEGREE).is_multiple_of(2) { value as i128 } else { -value as i128 };
}

#[test]
fn multiples_of_truncated_products_are_exact() {
    let mut draws = Draws::new();
    for q in moduli(DEGREE) {
        let huge: Vec<_> = draws.uniform(2f64.powi(52), 33).iter().map(|x| x * (q.prime / 4) as f64).collect();
        for factor in [1.0, -1.0, reduced_limit(q)] {
            let mut target = vec![reduced_limit(q); huge.len()];
            add_multiple(q, &mut target, factor, &huge);
            assert_reduced_to(q, &target, huge.iter().map(|&x| residue(q, reduced_limit(q)) + product(q, x, factor)));
        }
    }
}

#[test]
fn substitution_moves_each_term() {
    let source = Draws::new().uniform(1000.0, DEGREE);
    for exponent in (1..2 * DEGREE).step_by(2) {
        let (mut target, mut expected) = ([0.0; DEGREE], [0; DEGREE]);
        substitute(&mut target, &source, exponent);
        source.iter().enumerate().for_each(|(power, &value)| add_term(&mut expected, power * exponent, value));
        assert_eq!(target.map(|x| x as i128), expected);
    }
}

#[test]
fn tweak_follows_its_definition_and_inverts() {
    for q in moduli(DEGREE) {
        for original in Draws::new().hard_cases(reduced_limit(q), DEGREE * DEGREE) {
            let mut values = original.clone();
            tweak(q, &mut Vec::from_iter(values.chunks_mut(DEGREE)), false);
            for (i, row) in values.chunks(DEGREE).enumerate() {
                let (exponent, mut sum) = (2 * reverse_bits(i, DEGREE) + 1, [0; DEGREE]);
                for (cell, &value) in original.iter().enumerate() {
                    add_term(&mut sum, cell / DEGREE * exponent + cell % DEGREE, value);
                }
                assert_reduced_to(q, row, sum.map(|x| x.rem_euclid(q.prime.into()) as u128));
            }
            tweak(q, &mut Vec::from_iter(values.chunks_mut(DEGREE)), true);
            assert_reduced_to(q, &values, original.iter().map(|&x| product(q, x, DEGREE as f64)));
        }
    }
}
