//! Homomorphic operations. The operands of each have the same number of limbs.

use rayon::prelude::*;

use crate::encryption::Ciphertext;
use crate::keyswitch::Decomposition;
use crate::ring::{Poly, Ring};
use crate::switch_key::SwitchKey;
use crate::{limb, products};

pub fn add(ring: &Ring, x: Ciphertext, y: &Ciphertext) -> Ciphertext {
    add_over(ring, &Vec::from_iter(0..y.limbs()), x, y)
}

pub fn add_over(ring: &Ring, basis: &[usize], x: Ciphertext, y: &Ciphertext) -> Ciphertext {
    let mut parts = x.parts;
    parts.par_iter_mut().zip(&y.parts).for_each(|(sums, addends)| {
        for ((sum, addend), &index) in sums.iter_mut().zip(addends).zip(basis) {
            limb::add(ring.primes[index].q, sum, addend);
        }
    });
    Ciphertext::new(parts)
}

pub fn add_plain(ring: &Ring, mut x: Ciphertext, plain: &Poly) -> Ciphertext {
    for ((sum, addend), prime) in x.parts[0].iter_mut().zip(plain).zip(&ring.primes) {
        limb::add(prime.q, sum, addend);
    }
    x
}

/// Adds an integer to every slot.
pub fn add_scalar(ring: &Ring, mut x: Ciphertext, scalar: f64) -> Ciphertext {
    for (sum, prime) in x.parts[0].iter_mut().zip(&ring.primes) {
        let (q, addend) = (prime.q, prime.q.reduce_wide(scalar));
        limb::update(q, sum, [], move |x, []| q.reduce(x + addend));
    }
    x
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
