use super::*;
use crate::modulus::{FACTOR_LIMIT, PRIME_LIMIT};

const EXACT_LIMIT: f64 = (1u64 << 53) as f64;

#[test]
fn reduce_is_exact_up_to_2_to_the_53() {
    for q in moduli(16) {
        let halfway = (EXACT_LIMIT as u64 / q.prime - 1) * q.prime + q.prime / 2;
        for limit in [reduced_limit(q), halfway as f64 + 2.0, EXACT_LIMIT] {
            for values in Draws::new().hard_cases(limit, 2000) {
                let reduced: Vec<_> = values.iter().map(|&x| q.reduce(x)).collect();
                assert_reduced_to(q, &reduced, residues(q, &values));
            }
        }
    }
}

#[test]
fn products_are_exact_and_within_their_bound_at_the_factor_limits() {
    let mut draws = Draws::new();
    for q in moduli(16) {
        let centred = (q.prime / 2) as f64;
        let limits =
            [(FACTOR_LIMIT - 1.0, centred), (0.75 * FACTOR_LIMIT, centred + 1.0), (centred + 1.0, centred + 1.0)];
        for (first_limit, second_limit) in limits {
            for first in draws.hard_cases(first_limit, 500) {
                for (&a, b) in first.iter().cycle().zip(draws.hard_cases(second_limit, 500).concat()) {
                    let result = q.mul(a, b);
                    assert_eq!(residue(q, result), product(q, a, b), "{a} * {b} for {q:?}");
                    assert!(result.abs() <= (0.5 + a.abs() / EXACT_LIMIT) * q.prime as f64 + 1.0);
                }
            }
        }
    }
}

#[test]
fn wide_integers_reduce_exactly() {
    for q in moduli(16) {
        for mantissa in [1.0, -1.0, EXACT_LIMIT - 1.0, 1.0 - EXACT_LIMIT] {
            let mut expected = residue(q, mantissa);
            for exponent in 0..900 {
                assert_reduced_to(q, &[q.reduce_wide(mantissa * 2f64.powi(exponent))], [expected]);
                expected = 2 * expected % u128::from(q.prime);
            }
        }
    }
}

#[test]
fn canonical_residues_and_inverses_are_right() {
    for q in moduli(16) {
        for x in Draws::new().hard_cases(reduced_limit(q), 50).concat() {
            assert_eq!(u128::from(q.canonical(x)), residue(q, x));
            assert_eq!(product(q, x, q.invert(x)), u128::from(x != 0.0));
        }
    }
}

#[test]
fn the_root_of_unity_is_the_least_primitive_one() {
    for prime in [97, 193, 257, 12289] {
        let least = (2..prime).find(|&root| (0..16).fold(1, |power, _| power * root % prime) == prime - 1);
        let q = Modulus::new(prime, Arch::Scalar);
        assert_eq!(Some(q.canonical(q.root_of_unity(32))), least);
    }
}

#[test]
fn a_ring_refuses_what_it_cannot_compute_with() {
    let too_large = primes(51, 16).next().unwrap();
    assert!(too_large > PRIME_LIMIT);
    assert!(Ring::new(16, &[97], &[193], Arch::Scalar).is_ok());
    let refused: [(usize, &[u64], &[u64]); 8] = [
        (8, &[97], &[193]),
        (24, &[97], &[193]),
        (16, &[], &[193]),
        (16, &[97], &[]),
        (16, &[97], &[97]),
        (16, &[33], &[193]),
        (16, &[101], &[193]),
        (16, &[too_large], &[193]),
    ];
    for (degree, chain, special) in refused {
        assert!(Ring::new(degree, chain, special, Arch::Scalar).is_err(), "{degree} {chain:?} {special:?}");
    }
}
