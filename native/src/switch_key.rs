//! The keys of key switching, as they lie in memory.

use std::ops::Range;

use rayon::prelude::*;

use crate::dot;
use crate::encryption::{Ciphertext, SecretKey};
use crate::limb::{self, Limb, TILE};
use crate::modulus::Modulus;
use crate::ring::Ring;
use crate::sampling::PublicSeed;

/// Serves ciphertexts of up to `limbs` primes.
pub struct SwitchKey {
    pub limbs: usize,
    /// One for each prime of its basis.
    columns: Vec<Column>,
    /// One for each digit.
    seeds: Vec<Option<PublicSeed>>,
    /// For a rotation key, its step and the permutation that follows the switch.
    pub rotation: Option<(usize, Vec<u32>)>,
    /// The residues that each tile of a result is made from.
    pub origins: Vec<Range<usize>>,
}

/// Both parts of every digit, modulo one prime. Reading keys bounds a rotation's speed, so small residues are packed,
/// and the tiles lie in the order in which they are read.
///
/// The parts lie end to end, since the allocator would add an eighth to each limb of a large ring.
pub enum Column {
    Narrow(Vec<i32>),
    Wide(Vec<f64>),
}

impl Column {
    fn new(q: Modulus, digits: &[Ciphertext], position: usize, origins: &[Range<usize>]) -> Self {
        let limbs = digits.iter().flat_map(|digit| &digit.parts).map(|part| &part[position]);
        let tiles = Vec::from_iter(limbs.flat_map(|limb| origins.iter().map(|origin| &limb[origin.clone()])));
        let residues = tiles.concat();
        if q.bits() > i32::BITS {
            return Self::Wide(residues);
        }
        Self::Narrow(Vec::from_iter(residues.iter().map(|&x| x as i32)))
    }

    /// Writes a limb, which is counted by digit and part, in its usual order.
    fn copy_to(&self, limb: usize, origins: &[Range<usize>], target: &mut [f64]) {
        for (origin, tile) in origins.iter().zip(limb * origins.len()..) {
            let (target, start) = (&mut target[origin.clone()], tile * origin.len());
            match self {
                Self::Narrow(residues) => {
                    target.iter_mut().zip(&residues[start..]).for_each(|(copy, &x)| *copy = x.into())
                }
                Self::Wide(residues) => target.copy_from_slice(&residues[start..][..origin.len()]),
            }
        }
    }
}

/// A rotation keeps aligned runs together, so each tile of its result comes from one tile. These are those.
fn origins(degree: usize, rotation: Option<&(usize, Vec<u32>)>) -> Vec<Range<usize>> {
    let origin = |start: usize| rotation.map_or(start, |(_, sources)| sources[start] as usize / TILE * TILE);
    Vec::from_iter((0..degree).step_by(TILE).map(origin).map(|origin| origin..origin + TILE.min(degree)))
}

impl SwitchKey {
    pub fn from_digits(ring: &Ring, limbs: usize, digits: Vec<Ciphertext>, step: Option<usize>) -> Self {
        let rotation = step.map(|step| (step, ring.rotation_sources(step)));
        let origins = origins(ring.degree, rotation.as_ref());
        let column = |(position, index): (usize, usize)| Column::new(ring.primes[index].q, &digits, position, &origins);
        let columns = ring.key_basis(limbs).into_par_iter().enumerate().map(column).collect();
        Self { limbs, columns, seeds: digits.iter().map(|digit| digit.seed).collect(), rotation, origins }
    }

    pub fn digits(&self) -> impl IndexedParallelIterator<Item = Ciphertext> {
        let limb = |position: usize, number: usize| {
            let mut limb = Limb::zeros(self.degree());
            self.columns[position].copy_to(number, &self.origins, &mut limb);
            limb
        };
        self.seeds.par_iter().enumerate().map(move |(number, &seed)| {
            let digit = Ciphertext::from_limbs(self.columns.len(), |i| [limb(i, 2 * number), limb(i, 2 * number + 1)]);
            Ciphertext { seed, ..digit }
        })
    }

    /// Its residues modulo the ring's prime `index`.
    pub fn column(&self, ring: &Ring, index: usize) -> &Column {
        &self.columns[index.checked_sub(ring.chain_length).map_or(index, |number| self.limbs + number)]
    }

    pub fn residues(&self) -> usize {
        self.columns.len() * 2 * self.seeds.len() * self.degree()
    }

    /// Writes all its residues, by prime, digit, part and position.
    pub fn copy_to(&self, target: &mut [f64]) {
        let limbs = 2 * self.seeds.len();
        let targets = target.par_chunks_exact_mut(self.degree()).enumerate();
        targets.for_each(|(i, target)| self.columns[i / limbs].copy_to(i % limbs, &self.origins, target));
    }

    fn degree(&self) -> usize {
        self.origins.len() * self.origins[0].len()
    }

    pub fn between(ring: &Ring, source: &SecretKey, target: &SecretKey, limbs: usize) -> Self {
        Self::from_digits(ring, limbs, encrypt_digits(ring, source, target, limbs), None)
    }

    pub fn relinearization(ring: &Ring, secret: &SecretKey, limbs: usize) -> Self {
        let mut square = SecretKey(secret.0.clone());
        for (limb, prime) in square.0.iter_mut().zip(&ring.primes) {
            let q = prime.q;
            limb::update(q, limb, [], move |s, []| q.mul_reduced(s, s));
        }
        Self::between(ring, &square, secret, limbs)
    }

    /// Switches to the secret rotated *back*, so that the permutation comes last. Hoisted digits
    /// are then read in order, and only two polynomials are permuted.
    pub fn rotation(ring: &Ring, secret: &SecretKey, step: usize, limbs: usize) -> Self {
        let slots = ring.degree / 2;
        let back = ring.rotation_sources((slots - step % slots) % slots + step / slots * slots);
        let target = SecretKey(secret.0.iter().map(|limb| limb.permuted(&back)).collect());
        Self::from_digits(ring, limbs, encrypt_digits(ring, secret, &target, limbs), Some(step))
    }
}

/// Digit `d` encrypts `P·source` on its own primes and zero on the rest, at every level alike.
fn encrypt_digits(ring: &Ring, source: &SecretKey, target: &SecretKey, limbs: usize) -> Vec<Ciphertext> {
    let basis = ring.key_basis(limbs);
    let encrypt = |range: Range<usize>| {
        let mut digit = target.sample(ring, &basis, |_| Limb::zeros(ring.degree));
        for index in range {
            let q = ring.primes[index].q;
            let terms = [(ring.product(ring.special(), q), [&source.0[index][..]])];
            dot::add_terms(q, [&mut digit.parts[0][index]], 0, &terms);
        }
        digit
    };
    ring.digits(limbs).into_par_iter().map(encrypt).collect()
}
