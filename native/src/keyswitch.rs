//! Hybrid key switching. A digit spans as many primes as there are special ones.

use std::ops::{Deref, Range};

use rayon::prelude::*;

use crate::basis::Lifted;
use crate::encryption::{Ciphertext, SecretKey};
use crate::limb::{self, Limb, PairTerm};
use crate::modulus::Modulus;
use crate::ring::{Poly, Ring};
use crate::sampling::PublicSeed;

/// Serves ciphertexts of up to `limbs` primes.
pub struct SwitchKey {
    pub limbs: usize,
    /// One for each extended prime.
    columns: Vec<Column>,
    /// One for each digit.
    seeds: Vec<Option<PublicSeed>>,
    /// For a rotation key, its step and the permutation that follows the switch.
    pub rotation: Option<(usize, Vec<u32>)>,
}

/// Both parts of every digit, modulo one prime. Reading keys bounds a rotation's speed, so small residues are packed.
enum Column {
    Narrow(Vec<[Vec<i32>; 2]>),
    Wide(Vec<[Limb; 2]>),
}

impl Column {
    fn new(q: Modulus, digits: &[Ciphertext], position: usize) -> Self {
        let limbs = digits.iter().map(|digit| digit.parts.each_ref().map(|part| part[position].clone()));
        if q.bits() > i32::BITS {
            return Self::Wide(limbs.collect());
        }
        Self::Narrow(limbs.map(|pair| pair.map(|limb| limb.iter().map(|&x| x as i32).collect())).collect())
    }

    fn digit(&self, number: usize) -> [Limb; 2] {
        let widened = |residues: &Vec<i32>| Limb::from_slice(&Vec::from_iter(residues.iter().map(|&x| f64::from(x))));
        match self {
            Self::Narrow(digits) => digits[number].each_ref().map(widened),
            Self::Wide(digits) => digits[number].clone(),
        }
    }

    fn add_products(&self, q: Modulus, sums: [&mut [f64]; 2], start: usize, extended: &[Limb]) {
        fn terms<'a, T>(extended: &'a [Limb], digits: &'a [[impl Deref<Target = [T]>; 2]]) -> Vec<PairTerm<'a, T>> {
            extended.iter().zip(digits).map(|(x, [b, a])| (&x[..], [&b[..], &a[..]])).collect()
        }
        match self {
            Self::Narrow(digits) => limb::add_pair_products(q, sums, start, &terms(extended, digits)),
            Self::Wide(digits) => limb::add_pair_products(q, sums, start, &terms(extended, digits)),
        }
    }
}

pub fn digit_ranges(ring: &Ring, limbs: usize) -> Vec<Range<usize>> {
    let width = ring.special().len();
    (0..limbs).step_by(width).map(|start| start..limbs.min(start + width)).collect()
}

impl SwitchKey {
    pub fn from_digits(ring: &Ring, limbs: usize, digits: Vec<Ciphertext>, step: Option<usize>) -> Self {
        let column = |(position, index): (usize, usize)| Column::new(ring.primes[index].q, &digits, position);
        Self {
            limbs,
            columns: ring.extended(limbs).into_par_iter().enumerate().map(column).collect(),
            seeds: digits.iter().map(|digit| digit.seed).collect(),
            rotation: step.map(|step| (step, ring.rotation_sources(step))),
        }
    }

    pub fn digits(&self) -> impl IndexedParallelIterator<Item = Ciphertext> {
        let digit = |number| Ciphertext::from_limbs(self.columns.len(), |i| self.columns[i].digit(number));
        self.seeds.par_iter().enumerate().map(move |(number, &seed)| Ciphertext { seed, ..digit(number) })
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
    let basis = ring.extended(limbs);
    let encrypt = |range: Range<usize>| {
        let mut digit = target.sample(ring, &basis, |_| Limb::zeros(ring.degree));
        for index in range {
            let q = ring.primes[index].q;
            let terms = [(ring.product(ring.special(), q), &source.0[index][..])];
            limb::add_multiples(q, &mut digit.parts[0][index], terms.into_iter());
        }
        digit
    };
    digit_ranges(ring, limbs).into_par_iter().map(encrypt).collect()
}

/// A polynomial split into digits, to be switched, and the parts that are added to the result unswitched.
pub struct Decomposition<'a> {
    ring: &'a Ring,
    poly: &'a Poly,
    kept: &'a [&'a Poly],
    digits: Vec<(Range<usize>, Lifted<'a>)>,
}

impl<'a> Decomposition<'a> {
    pub fn new(ring: &'a Ring, poly: &'a Poly, kept: &'a [&'a Poly]) -> Self {
        let lift =
            |range: Range<usize>| (range.clone(), Lifted::new(ring, range.clone().collect(), poly[range].to_vec()));
        Self { ring, poly, kept, digits: digit_ranges(ring, poly.len()).into_par_iter().map(lift).collect() }
    }

    /// `P·kept + switch(poly)` over the extended primes, then permuted if the key rotates.
    ///
    /// The digits are extended to one prime at a time, and used while they are still in cache.
    pub fn switch(&self, key: &SwitchKey) -> Ciphertext {
        self.switch_and_sum(&[key])
    }

    /// The sum of [`Self::switch`] over at least one key, from one extension of the digits.
    pub fn switch_and_sum(&self, keys: &[&SwitchKey]) -> Ciphertext {
        let basis = self.ring.extended(self.poly.len());
        Ciphertext::from_limbs(basis.len(), |position| {
            let (index, extended) = (basis[position], self.extended(basis[position]));
            let add = |mut sums: [Limb; 2], terms: [Limb; 2]| {
                sums.iter_mut().zip(&terms).for_each(|(sum, term)| limb::add(self.ring.primes[index].q, sum, term));
                sums
            };
            keys.iter().map(|key| self.switch_prime(index, &extended, key)).reduce(add).expect("there is a key")
        })
    }

    /// The same for each key, from one extension of the digits (hoisting). `finish` gets each result while it is
    /// still in cache.
    pub fn switch_each(
        &self,
        keys: &[&SwitchKey],
        finish: impl Fn(Ciphertext) -> Ciphertext + Sync,
    ) -> Vec<Ciphertext> {
        if let [key] = keys {
            return vec![finish(self.switch(key))];
        }
        let basis = self.ring.extended(self.poly.len());
        let extended: Vec<_> = basis.par_iter().map(|&index| self.extended(index)).collect();
        let switch = |key| Ciphertext::from_limbs(basis.len(), |i| self.switch_prime(basis[i], &extended[i], key));
        keys.par_iter().map(|key| finish(switch(key))).collect()
    }

    fn extended(&self, index: usize) -> Vec<Limb> {
        let extend = |(range, digit): &(Range<usize>, Lifted)| {
            if range.contains(&index) { self.poly[index].clone() } else { digit.limb(index) }
        };
        self.digits.par_iter().map(extend).collect()
    }

    fn switch_prime(&self, index: usize, extended: &[Limb], key: &SwitchKey) -> [Limb; 2] {
        let (ring, in_chain) = (self.ring, index < self.poly.len());
        let q = ring.primes[index].q;
        let special = ring.product(ring.special(), q);
        let position = if in_chain { index } else { key.limbs + index - ring.chain_length };
        let sources = key.rotation.as_ref().map(|(_, sources)| &sources[..]);
        Limb::by_tiles(ring.degree, sources, |start, mut sums: [_; 2]| {
            for (sum, poly) in sums.iter_mut().zip(self.kept).filter(|_| in_chain) {
                limb::update(q, sum, [&poly[index][start..]], move |_, [x]| q.mul_reduced(x, special));
            }
            key.columns[position].add_products(q, sums, start, extended);
        })
    }
}
