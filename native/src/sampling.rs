//! All randomness. Secrets and errors come from ChaCha20 keyed by the operating system on every
//! call, so no state exists that a fork could copy. Published seeds expand to uniform parts only.

use chacha20::ChaCha20Rng;
use chacha20::rand_core::{Rng, SeedableRng};
use group::ff::Field;
use zeroize::Zeroizing;

use crate::limb::Limb;
use crate::modulus::Modulus;

/// Coin pairs of the centred binomial error: its deviation is sqrt(21 / 2) = 3.24.
const COINS: u32 = 21;

fn entropy() -> [u8; 32] {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).expect("the operating system gives random bytes");
    bytes
}

/// Stands for the uniform part of one ciphertext or key digit, and is sent in its place.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PublicSeed(pub [u8; 32]);

impl PublicSeed {
    pub fn fresh() -> Self {
        Self(entropy())
    }

    /// Uniform residues for the ring's prime number `index`, each prime on a stream of its own.
    pub fn expand(self, index: usize, q: Modulus, degree: usize) -> Limb {
        let mut stream = ChaCha20Rng::from_seed(self.0);
        stream.set_stream(index as u64);
        let mask = (1 << q.bits()) - 1;
        let mut limb = Limb::zeros(degree);
        if q.bits() <= u32::BITS {
            fill_below(q.prime, &mut limb, || u64::from(stream.next_u32()) & mask);
        } else {
            fill_below(q.prime, &mut limb, || stream.next_u64() & mask);
        }
        limb
    }
}

/// Rejection sampling, centred: `limit` is odd.
#[inline(always)]
fn fill_below(limit: u64, values: &mut [f64], mut draw: impl FnMut() -> u64) {
    for value in values {
        let accepted = std::iter::repeat_with(&mut draw).find(|&candidate| candidate < limit);
        *value = (accepted.expect("the stream is endless") as i64 - limit as i64 / 2) as f64;
    }
}

/// Uniform modulo the order of a curve: a secret key, or the mask of one encryption.
pub fn scalar<F: Field>() -> F {
    F::random(&mut ChaCha20Rng::from_seed(entropy()))
}

pub fn ternary(degree: usize) -> Zeroizing<Vec<f64>> {
    let mut stream = ChaCha20Rng::from_seed(entropy());
    let mut values = Zeroizing::new(vec![0.0; degree]);
    fill_below(3, &mut values, || u64::from(stream.next_u32() & 3));
    values
}

/// Exactly `weight` coefficients are ±1. The degree is a power of two, and no less than the weight.
pub fn sparse_ternary(degree: usize, weight: usize) -> Zeroizing<Vec<f64>> {
    let mut stream = ChaCha20Rng::from_seed(entropy());
    let mut values = Zeroizing::new(vec![0.0; degree]);
    for _ in 0..weight {
        let mut draws = std::iter::repeat_with(|| stream.next_u32() as usize);
        let draw = draws.find(|draw| values[draw / 2 % degree] == 0.0).expect("the stream is endless");
        values[draw / 2 % degree] = if draw.is_multiple_of(2) { 1.0 } else { -1.0 };
    }
    values
}

pub fn error(degree: usize) -> Zeroizing<Vec<f64>> {
    let mut stream = ChaCha20Rng::from_seed(entropy());
    let heads = |bits: u64| (bits & ((1 << COINS) - 1)).count_ones() as i32;
    let draws = (0..degree).map(|_| stream.next_u64());
    Zeroizing::new(draws.map(|bits| f64::from(heads(bits) - heads(bits >> COINS))).collect())
}
