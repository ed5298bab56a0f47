//! Modulus raising, under a sparse secret that exists only while the keys are made.
//!
//! Lifting `[b, a]` from the first prime q adds `q·I` to the message, with |I| at most half the weight of the secret.
//! A sparse secret is safe only under a small modulus, so the key *to* it lives on the `entry` ring, which has the
//! first prime and one special prime. The key *from* it is an encryption under the dense secret.

use crate::basis::Lifted;
use crate::encryption::{Ciphertext, SecretKey};
use crate::keyswitch::{Decomposition, SwitchKey};
use crate::limb;
use crate::ring::Ring;
use crate::sampling;

pub const SPARSE_WEIGHT: usize = 32;

/// The keys to a new sparse secret and back.
pub fn keys(ring: &Ring, entry: &Ring, dense: &SecretKey) -> (SwitchKey, SwitchKey) {
    let sparse = SecretKey::from_coefficients(ring, &sampling::sparse_ternary(ring.degree, SPARSE_WEIGHT));
    let narrowed = |secret: &SecretKey| SecretKey(vec![secret.0[0].clone(), secret.0[ring.chain_length].clone()]);
    (
        SwitchKey::between(entry, &narrowed(dense), &narrowed(&sparse), 1),
        SwitchKey::between(ring, &sparse, dense, ring.chain_length),
    )
}

/// From the first prime to the whole chain, times the inverse of `divisor` there.
pub fn raise(ring: &Ring, entry: &Ring, x: &Ciphertext, keys: (&SwitchKey, &SwitchKey), divisor: f64) -> Ciphertext {
    let lifted = switched(entry, x, keys.0).parts.map(|part| Lifted::new(ring, vec![0], part));
    let raised = Ciphertext::from_limbs(ring.chain_length, |index| {
        lifted.each_ref().map(|part| {
            let mut limb = part.limb(index);
            limb::reduce(ring.primes[index].q, &mut limb);
            limb
        })
    });
    let mut result = switched(ring, &raised, keys.1);
    for (limb, prime) in result.parts.iter_mut().flat_map(|part| part.iter_mut().zip(&ring.primes)) {
        limb::scale(prime.q, limb, prime.q.invert(divisor));
    }
    result
}

fn switched(ring: &Ring, x: &Ciphertext, key: &SwitchKey) -> Ciphertext {
    Decomposition::new(ring, &x.parts[1], &[&x.parts[0]]).switch(key).divide(ring, &ring.extended(x.limbs()), x.limbs())
}
