use super::*;
use crate::limb::{self, Limb, TILE};

/// More than a tile, and no multiple of a vector, so that every tail runs.
const LENGTH: usize = TILE + 13;

/// Several times the lazy terms of the largest primes.
const TERMS: usize = 40;

#[test]
fn sums_and_scalings_are_exact() {
    for q in moduli(16) {
        let cases = Draws::new().hard_cases(reduced_limit(q), LENGTH);
        for (x, y) in cases.iter().flat_map(|x| cases.iter().map(move |y| (x, y))) {
            let (mut sum, mut scaled) = (x.clone(), x.clone());
            limb::add(q, &mut sum, y);
            limb::scale(q, &mut scaled, y[0]);
            assert_reduced_to(q, &sum, x.iter().zip(y).map(|(&x, &y)| residue(q, x) + residue(q, y)));
            assert_reduced_to(q, &scaled, x.iter().map(|&x| product(q, x, y[0])));
        }
    }
}

#[test]
fn long_sums_of_multiples_are_exact_for_residues_of_any_prime() {
    for q in moduli(16) {
        for values in Draws::new().hard_cases((1u64 << 49) as f64, LENGTH) {
            // Equal terms never cancel, so their sum grows as fast as any can.
            for factor in [1.0, reduced_limit(q), -reduced_limit(q), (q.prime / 3) as f64] {
                let mut sum = vec![reduced_limit(q); LENGTH];
                limb::add_multiples(q, &mut sum, std::iter::repeat_n((factor, &values[..]), TERMS));
                let expected = |&x| residue(q, reduced_limit(q)) + TERMS as u128 * product(q, x, factor);
                assert_reduced_to(q, &sum, values.iter().map(expected));
            }
        }
    }
}

#[test]
fn long_sums_of_pair_products_are_exact() {
    for q in moduli(16) {
        let start = reduced_limit(q);
        let cases = Draws::new().hard_cases(start, LENGTH);
        let other = Draws::new().uniform(start - 1.0, LENGTH);
        for (shared, x) in cases.iter().flat_map(|x| cases.iter().map(move |y| (x, y))) {
            let (mut first, mut second) = (vec![start; LENGTH], vec![start; LENGTH]);
            limb::add_pair_products(q, [&mut first, &mut second], 0, &[(&shared[..], [&x[..], &other[..]]); TERMS]);
            for (sum, factors) in [(first, x), (second, &other)] {
                let expected = |(&a, &b)| residue(q, start) + TERMS as u128 * product(q, a, b);
                assert_reduced_to(q, &sum, shared.iter().zip(factors).map(expected));
            }
        }
    }
}

#[test]
fn long_sums_of_tensor_products_are_exact() {
    for q in moduli(16) {
        let start = reduced_limit(q);
        let cases = Draws::new().hard_cases(start, LENGTH);
        for (x, y) in cases.iter().flat_map(|x| cases.iter().map(move |y| (x, y))) {
            let mut sums = [(); 3].map(|()| vec![start; LENGTH]);
            limb::add_tensor_products(q, sums.each_mut().map(|sum| &mut sum[..]), 0, &[[&x[..], x, y, y]; TERMS]);
            for (sum, times) in sums.iter().zip([TERMS, 2 * TERMS, TERMS]) {
                let expected = |(&a, &b)| residue(q, start) + times as u128 * product(q, a, b);
                assert_reduced_to(q, sum, x.iter().zip(y).map(expected));
            }
        }
    }
}

#[test]
fn tiles_are_permuted_as_a_whole_limb_is() {
    for degree in [16, limb::TILE, 8 * limb::TILE] {
        let values = Limb::from_slice(&Draws::new().uniform(1e9, degree));
        for step in [1, 5, degree / 4, degree / 2 - 1, degree / 2, degree - 3] {
            let sources = super::ring(degree, &[40, 40], pulp::Arch::Scalar).rotation_sources(step);
            for arch in [pulp::Arch::Scalar, pulp::Arch::new()] {
                let [tiled] = Limb::by_tiles(degree, Some((arch, &sources)), |start, [tile]| {
                    tile.copy_from_slice(&values[start..start + tile.len()]);
                });
                assert!(tiled[..] == values.permuted(&sources)[..]);
            }
        }
    }
}

#[test]
fn writing_to_a_clone_leaves_the_original() {
    let original = Limb::from_slice(&[1.0; 8]);
    let mut clone = original.clone();
    clone[0] = 2.0;
    assert_eq!((original[0], clone[0]), (1.0, 2.0));
}
