//! Ring switching to a module over a subring, and packing back from it, on the entry ring of bootstrapping.
//!
//! The small secret is uniform ternary in the subring of Z = X^(N/degree). With Y = Z^rank it is `Σ Z^j·s_j(Y)`, and
//! each coefficient of a ciphertext over Y is then an MLWE ciphertext under the parts s_j (Bae et al., CRYPTO 2023).

use rayon::prelude::*;
use zeroize::Zeroizing;

use crate::encryption::{Ciphertext, SecretKey};
use crate::evaluate::add_over;
use crate::keyswitch::Decomposition;
use crate::limb::{self, Limb};
use crate::ring::Ring;
use crate::sampling;
use crate::switch_key::SwitchKey;

/// The key to a new small secret, and then a key back from each of its parts.
pub fn keys(entry: &Ring, dense: &SecretKey, degree: usize, rank: usize) -> Vec<SwitchKey> {
    let small = sampling::ternary(degree);
    // The secret whose coefficients are every `step`-th of the small one from `first` on, spread evenly.
    let embedded = |first: usize, step: usize| {
        let mut coefficients = Zeroizing::new(vec![0.0; entry.degree]);
        let places = coefficients.iter_mut().step_by(entry.degree / degree * step);
        places.zip(small[first..].iter().step_by(step)).for_each(|(place, &value)| *place = value);
        SecretKey::from_coefficients(entry, &coefficients)
    };
    let parts = (0..rank).into_par_iter().map(|part| SwitchKey::between(entry, &embedded(part, rank), dense, 1));
    rayon::iter::once(SwitchKey::between(entry, dense, &embedded(0, 1), 1)).chain(parts).collect()
}

/// The ciphertext of `b + Σ a_j·s_j` under the dense secret. The coefficients may be integers up to 2^50·q.
pub fn pack(entry: &Ring, b: &[f64], terms: &[(&[f64], &SwitchKey)]) -> Ciphertext {
    let (prime, basis) = (&entry.primes[0], entry.extended(1));
    let transformed = |coefficients: &[f64]| {
        let mut limb = Limb::from_slice(coefficients);
        limb::reduce(prime.q, &mut limb);
        prime.ntt.forward(&mut limb);
        vec![limb]
    };
    let switched = terms.par_iter().map(|(a, key)| Decomposition::new(entry, &transformed(a), &[]).switch(key));
    let sum = switched.reduce_with(|sum, term| add_over(entry, &basis, sum, &term)).expect("the rank is at least 1");
    let mut result = sum.divide(entry, &basis, 1);
    limb::add(prime.q, &mut result.parts[0][0], &transformed(b)[0]);
    result
}
