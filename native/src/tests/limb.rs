use super::*;
use crate::limb::{self, Limb, TILE};

/// More than a tile, and no multiple of a vector, so that every tail runs.
const LENGTH: usize = TILE + 13;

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
fn writing_to_a_clone_leaves_the_original() {
    let original = Limb::from_slice(&[1.0; 8]);
    let mut clone = original.clone();
    clone[0] = 2.0;
    assert_eq!((original[0], clone[0]), (1.0, 2.0));
}
