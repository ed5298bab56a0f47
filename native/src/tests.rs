//! Tests of the kernels against integer arithmetic, on every instruction set of the machine.

mod basis;
mod bfv;
mod bytes;
mod coefficients;
mod dot;
mod interruption;
mod limb;
mod modular_gemm;
mod modulus;
mod ntt;
mod products;
mod sampling;

use chacha20::ChaCha20Rng;
use chacha20::rand_core::{Rng, SeedableRng};
use pulp::Arch;

use crate::modulus::Modulus;
use crate::ring::Ring;

/// Scalar code, the widest vectors, and AVX2 where it is not the widest.
fn arches() -> Vec<Arch> {
    let mut arches = vec![Arch::Scalar, Arch::new()];
    #[cfg(target_arch = "x86_64")]
    if matches!(Arch::new(), Arch::V4(_)) {
        arches.extend(pulp::x86::V3::try_new().map(Arch::V3));
    }
    arches
}

/// The primes below 2^bits that suit a ring, from the largest down.
fn primes(bits: u32, degree: usize) -> impl Iterator<Item = u64> {
    let candidates = (1..(1u64 << bits) / (2 * degree as u64)).rev().map(move |k| 2 * degree as u64 * k + 1);
    candidates.filter(|&candidate| primal_check::miller_rabin(candidate))
}

/// The largest primes allowed, the largest for which each transform is lazy, middling ones and the least,
/// each on every instruction set.
fn moduli(degree: usize) -> Vec<Modulus> {
    let least = (1..).map(|k| 2 * degree as u64 * k + 1).find(|&candidate| primal_check::miller_rabin(candidate));
    let chosen = [50, 49, 45, (51 - degree.ilog2()).min(44), 33, 25]
        .into_iter()
        .flat_map(|bits| primes(bits, degree).next())
        .chain(least);
    chosen.flat_map(|prime| arches().into_iter().map(move |arch| Modulus::new(prime, arch))).collect()
}

/// The last prime is the special one.
fn ring(degree: usize, bits: &[u32], arch: Arch) -> Ring {
    let mut chosen = Vec::new();
    for &size in bits {
        chosen.push(primes(size, degree).find(|prime| !chosen.contains(prime)).unwrap());
    }
    let (chain, special) = chosen.split_at(bits.len() - 1);
    Ring::new(degree, chain, special, arch).unwrap()
}

/// The largest magnitude of a reduced residue.
fn reduced_limit(q: Modulus) -> f64 {
    (q.prime / 2 + 1) as f64
}

/// The representative in [0, q) of what must be an integer.
fn residue(q: Modulus, x: f64) -> u128 {
    assert_eq!(x.fract(), 0.0, "{x} is not an integer");
    (x as i128).rem_euclid(q.prime.into()) as u128
}

fn residues(q: Modulus, values: &[f64]) -> Vec<u128> {
    values.iter().map(|&x| residue(q, x)).collect()
}

fn product(q: Modulus, a: f64, b: f64) -> u128 {
    residue(q, a) * residue(q, b) % u128::from(q.prime)
}

#[track_caller]
fn assert_reduced_to(q: Modulus, values: &[f64], expected: impl IntoIterator<Item = u128>) {
    let expected: Vec<_> = expected.into_iter().map(|x| x % u128::from(q.prime)).collect();
    assert!(residues(q, values) == expected, "wrong residues for {q:?}");
    assert!(values.iter().all(|x| x.abs() <= reduced_limit(q)), "unreduced residues for {q:?}");
}

/// Repeatable test data.
struct Draws(ChaCha20Rng);

impl Draws {
    fn new() -> Self {
        Self(ChaCha20Rng::from_seed([7; 32]))
    }

    fn uniform(&mut self, limit: f64, count: usize) -> Vec<f64> {
        (0..count).map(|_| ((self.0.next_u64() % (2 * limit as u64 + 1)) as i64 - limit as i64) as f64).collect()
    }

    /// Integers within `limit`: at either end throughout, near both ends at random, and uniform.
    fn hard_cases(&mut self, limit: f64, count: usize) -> [Vec<f64>; 4] {
        let near_ends = self.uniform(4.0, count).iter().map(|offset| limit.copysign(*offset) - offset).collect();
        [vec![limit; count], vec![-limit; count], near_ends, self.uniform(limit, count)]
    }
}
