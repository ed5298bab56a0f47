//! All randomness. Secrets and errors come from ChaCha20 keyed by the operating system on every
//! call, so no state exists that a fork could copy. Published seeds expand to uniform parts only.

use chacha20::ChaCha20Rng;
use chacha20::rand_core::{Rng, SeedableRng};
use group::ff::Field;
use pulp::Arch;
use zeroize::{Zeroize, Zeroizing};

use crate::limb::Limb;
use crate::modulus::Modulus;
use crate::vectorized;

/// Coin pairs of the centred binomial error: its deviation is sqrt(21 / 2) = 3.24.
const COINS: u32 = 21;
/// Drawn at a time, so that converting them vectorizes.
const BATCH_BYTES: usize = 2048;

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
        let mut limb = Limb::zeros(degree);
        if q.bits() <= u32::BITS {
            fill_below::<4>(q.prime, &mut limb, &mut stream);
        } else {
            fill_below::<8>(q.prime, &mut limb, &mut stream);
        }
        limb
    }
}

/// Rejection sampling on the low bits of words of `BYTES`, centred: `limit` is odd.
fn fill_below<const BYTES: usize>(limit: u64, mut values: &mut [f64], stream: &mut ChaCha20Rng) {
    let (mask, mut bytes) = (limit.next_power_of_two() - 1, [0; BATCH_BYTES]);
    let draw = |word: &[u8; BYTES]| u64::from_le_bytes(std::array::from_fn(|i| *word.get(i).unwrap_or(&0))) & mask;
    let centred = |draw: u64| (draw as i64 - limit as i64 / 2) as f64;
    while !values.is_empty() {
        stream.fill_bytes(&mut bytes);
        let draws = bytes.as_chunks().0.iter().map(draw);
        // A prime is mostly just below a power of two, and then whole batches pass.
        let filled = vectorized!(Arch::new(), {
            if draws.clone().fold(true, |all, draw| all & (draw < limit)) {
                values.iter_mut().zip(draws).map(|(value, draw)| *value = centred(draw)).count()
            } else {
                values.iter_mut().zip(draws.filter(|&draw| draw < limit)).map(|(x, draw)| *x = centred(draw)).count()
            }
        });
        values = &mut values[filled..];
    }
    bytes.zeroize();
}

/// Uniform modulo the order of a curve: a secret key, or the mask of one encryption.
pub fn scalar<F: Field>() -> F {
    F::random(&mut ChaCha20Rng::from_seed(entropy()))
}

pub fn ternary(degree: usize) -> Zeroizing<Vec<f64>> {
    let mut stream = ChaCha20Rng::from_seed(entropy());
    let mut values = Zeroizing::new(vec![0.0; degree]);
    fill_below::<4>(3, &mut values, &mut stream);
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
    let (mut values, mut bytes) = (Zeroizing::new(vec![0.0; degree]), Zeroizing::new([0; BATCH_BYTES]));
    for batch in values.chunks_mut(BATCH_BYTES / 8) {
        stream.fill_bytes(&mut *bytes);
        vectorized!(Arch::new(), {
            for (value, bits) in batch.iter_mut().zip(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes)) {
                *value = f64::from(heads(bits) - heads(bits >> COINS));
            }
        });
    }
    values
}
