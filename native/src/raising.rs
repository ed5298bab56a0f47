//! Modulus raising, under a sparse secret that exists only while the keys are made.
//!
//! Lifting `[b, a]` from the first prime q adds `q·I` to the message, with |I| at most half the weight of the secret.
//! A sparse secret is safe only under a small modulus, so the key *to* it lives on the `entry` ring, which has the
//! first prime and one special prime. The key *from* it is an encryption under the dense secret.

use crate::encryption::{Ciphertext, SecretKey};
use crate::evaluate::switch;
use crate::ring::Ring;
use crate::switch_key::SwitchKey;
use crate::{basis, limb, sampling};

pub const SPARSE_WEIGHT: usize = 32;

/// The keys to a new sparse secret and back.
pub fn keys(ring: &Ring, entry: &Ring, dense: &SecretKey) -> (SwitchKey, SwitchKey) {
    let sparse = SecretKey::from_coefficients(ring, &sampling::sparse_ternary(ring.degree, SPARSE_WEIGHT));
    (
        SwitchKey::between(entry, &dense.on_entry(ring), &sparse.on_entry(ring), 1),
        SwitchKey::between(ring, &sparse, dense, ring.chain_length),
    )
}

/// From the first prime to `limbs` primes, times the inverse of `divisor` there.
pub fn raise(
    ring: &Ring,
    entry: &Ring,
    x: &Ciphertext,
    keys: (&SwitchKey, &SwitchKey),
    limbs: usize,
    divisor: f64,
) -> Ciphertext {
    let parts = switch(entry, x, keys.0).parts.map(|part| basis::coefficients(entry, part));
    let raised = Ciphertext::from_limbs(limbs, |index| parts.each_ref().map(|part| ring.transform(index, part)));
    let mut result = switch(ring, &raised, keys.1);
    for (limb, prime) in result.parts.iter_mut().flat_map(|part| part.iter_mut().zip(&ring.primes)) {
        limb::scale(prime.q, limb, prime.q.invert(divisor));
    }
    result
}
