//! Homomorphic operations. The operands of each have the same number of limbs.

use rayon::prelude::*;

use crate::encryption::Ciphertext;
use crate::keyswitch::Decomposition;
use crate::limb::{self, Limb};
use crate::modulus::Modulus;
use crate::products;
use crate::ring::{Poly, Ring};
use crate::switch_key::SwitchKey;

pub fn add(ring: &Ring, x: &Ciphertext, y: &Ciphertext) -> Ciphertext {
    Ciphertext::from_limbs(y.limbs(), |index| {
        [0, 1].map(|part| Limb::sum(ring.primes[index].q, [&x.parts[part][index], &y.parts[part][index]], 0.0))
    })
}

/// The same in place, and over any primes.
pub fn add_over(ring: &Ring, basis: &[usize], x: Ciphertext, y: &Ciphertext) -> Ciphertext {
    let mut parts = x.parts;
    parts.par_iter_mut().zip(&y.parts).for_each(|(sums, addends)| {
        for ((sum, addend), &index) in sums.iter_mut().zip(addends).zip(basis) {
            limb::add(ring.primes[index].q, sum, addend);
        }
    });
    Ciphertext::new(parts)
}

pub fn add_plain(ring: &Ring, x: &Ciphertext, plain: &Poly) -> Ciphertext {
    with_first_part(ring, x, |index, q| Limb::sum(q, [&x.parts[0][index], &plain[index]], 0.0))
}

/// Adds an integer to every slot.
pub fn add_scalar(ring: &Ring, x: &Ciphertext, scalar: f64) -> Ciphertext {
    with_first_part(ring, x, |index, q| Limb::sum(q, [&x.parts[0][index]], q.reduce_wide(scalar)))
}

/// The second part stays, and so does its seed.
fn with_first_part(ring: &Ring, x: &Ciphertext, limb: impl Fn(usize, Modulus) -> Limb + Sync) -> Ciphertext {
    let first = (0..x.limbs()).into_par_iter().map(|index| limb(index, ring.primes[index].q)).collect();
    Ciphertext { parts: [first, x.parts[1].clone()], seed: x.seed }
}

/// Forgets all but the first `limbs` primes.
pub fn truncate(mut x: Ciphertext, limbs: usize) -> Ciphertext {
    x.parts.iter_mut().for_each(|part| part.truncate(limbs));
    x
}

pub fn rescale(ring: &Ring, x: Ciphertext) -> Ciphertext {
    let limbs = x.limbs();
    x.divide(ring, &Vec::from_iter(0..limbs), limbs - 1)
}

/// Each `Σ x·y`, relinearized once. One division removes the special primes and rescales.
pub fn multiply(ring: &Ring, sums: &[Vec<(&Ciphertext, &Ciphertext)>], key: &SwitchKey) -> Vec<Ciphertext> {
    products::tensors(ring, sums, |[constant, linear, quadratic]| {
        let (limbs, switched) =
            (constant.len(), Decomposition::new(ring, &quadratic, &[&constant, &linear]).switch(key));
        switched.divide(ring, &ring.extended(limbs), limbs - 1)
    })
}

/// The same message under the key's other secret.
pub fn switch(ring: &Ring, x: &Ciphertext, key: &SwitchKey) -> Ciphertext {
    Decomposition::new(ring, &x.parts[1], &[&x.parts[0]]).switch(key).divide(ring, &ring.extended(x.limbs()), x.limbs())
}

/// One rotation of `x` for each key, hoisted.
pub fn rotate(ring: &Ring, x: &Ciphertext, keys: &[&SwitchKey]) -> Vec<Ciphertext> {
    let basis = ring.extended(x.limbs());
    Decomposition::new(ring, &x.parts[1], &[&x.parts[0]])
        .switch_each(keys, |rotated| rotated.divide(ring, &basis, x.limbs()))
}

/// `Σ rotate(x)` over at least one term, with one division by the special primes for all. Neighbouring terms of one
/// ciphertext are hoisted.
pub fn rotate_sum(ring: &Ring, terms: &[(&Ciphertext, &SwitchKey)]) -> Ciphertext {
    let limbs = terms[0].0.limbs();
    let basis = ring.extended(limbs);
    let switched = terms.par_chunk_by(|(x, _), (y, _)| std::ptr::eq(*x, *y)).map(|run| {
        let ([b, a], keys) = (&run[0].0.parts, Vec::from_iter(run.iter().map(|&(_, key)| key)));
        Decomposition::new(ring, a, &[b]).switch_and_sum(&keys)
    });
    let sum = switched.reduce_with(|sum, term| add_over(ring, &basis, sum, &term));
    sum.expect("there is a term").divide(ring, &basis, limbs)
}
