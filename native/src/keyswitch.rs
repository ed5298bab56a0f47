//! Hybrid key switching, over no more special primes than the level needs.
//!
//! A key holds `P·source` for the product P of all special primes. Without some of them it is a key for the rest, whose
//! source is larger by their product. So the polynomial that is switched is first divided by that, modulo its primes.

use std::ops::Range;

use rayon::prelude::*;

use crate::basis::{self, Lifted};
use crate::encryption::{Ciphertext, SecretKey};
use crate::limb::{self, Limb, PairTerm};
use crate::modulus::Modulus;
use crate::ring::{Poly, Ring};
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
}

/// Both parts of every digit, modulo one prime. Reading keys bounds a rotation's speed, so small residues are packed.
///
/// They lie end to end, since the allocator would add an eighth to each limb of a large ring.
enum Column {
    Narrow(Vec<i32>),
    Wide(Vec<f64>),
}

impl Column {
    fn new(q: Modulus, digits: &[Ciphertext], position: usize) -> Self {
        let limbs = Vec::from_iter(digits.iter().flat_map(|digit| &digit.parts).map(|part| &part[position][..]));
        let residues = limbs.concat();
        if q.bits() > i32::BITS {
            return Self::Wide(residues);
        }
        Self::Narrow(Vec::from_iter(residues.iter().map(|&x| x as i32)))
    }

    fn len(&self) -> usize {
        match self {
            Self::Narrow(residues) => residues.len(),
            Self::Wide(residues) => residues.len(),
        }
    }

    fn digit(&self, number: usize, digits: usize) -> [Limb; 2] {
        fn limbs<T: Copy + Into<f64>>(residues: &[T], number: usize, digits: usize) -> [Limb; 2] {
            let pair = pairs(residues, digits).nth(number).expect("the key has this digit");
            pair.map(|part| Limb::from_slice(&Vec::from_iter(part.iter().map(|&x| x.into()))))
        }
        match self {
            Self::Narrow(residues) => limbs(residues, number, digits),
            Self::Wide(residues) => limbs(residues, number, digits),
        }
    }

    fn add_products(&self, q: Modulus, sums: [&mut [f64]; 2], start: usize, extended: &[Limb], digits: usize) {
        fn terms<'a, T>(extended: &'a [Limb], residues: &'a [T], digits: usize) -> Vec<PairTerm<'a, T>> {
            extended.iter().map(|x| &x[..]).zip(pairs(residues, digits)).collect()
        }
        match self {
            Self::Narrow(residues) => limb::add_pair_products(q, sums, start, &terms(extended, residues, digits)),
            Self::Wide(residues) => limb::add_pair_products(q, sums, start, &terms(extended, residues, digits)),
        }
    }
}

/// Splits a column into the two parts of each digit.
fn pairs<T>(residues: &[T], digits: usize) -> impl Iterator<Item = [&[T]; 2]> {
    residues.chunks_exact(residues.len() / digits).map(|digit| digit.split_at(digit.len() / 2).into())
}

impl SwitchKey {
    pub fn from_digits(ring: &Ring, limbs: usize, digits: Vec<Ciphertext>, step: Option<usize>) -> Self {
        let column = |(position, index): (usize, usize)| Column::new(ring.primes[index].q, &digits, position);
        Self {
            limbs,
            columns: ring.key_basis(limbs).into_par_iter().enumerate().map(column).collect(),
            seeds: digits.iter().map(|digit| digit.seed).collect(),
            rotation: step.map(|step| (step, ring.rotation_sources(step))),
        }
    }

    pub fn digits(&self) -> impl IndexedParallelIterator<Item = Ciphertext> {
        let count = self.seeds.len();
        let digit = move |number| Ciphertext::from_limbs(self.columns.len(), |i| self.columns[i].digit(number, count));
        self.seeds.par_iter().enumerate().map(move |(number, &seed)| Ciphertext { seed, ..digit(number) })
    }

    pub fn residues(&self) -> usize {
        self.columns.len() * self.columns[0].len()
    }

    /// Writes all its residues, by prime, digit, part and position.
    pub fn copy_to(&self, target: &mut [f64]) {
        let copy = |(target, column): (&mut [f64], &Column)| match column {
            Column::Narrow(residues) => target.iter_mut().zip(residues).for_each(|(copy, &x)| *copy = x.into()),
            Column::Wide(residues) => target.copy_from_slice(residues),
        };
        target.par_chunks_exact_mut(self.columns[0].len()).zip(&self.columns).for_each(copy);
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
            let terms = [(ring.product(ring.special(), q), &source.0[index][..])];
            limb::add_multiples(q, &mut digit.parts[0][index], terms.into_iter());
        }
        digit
    };
    ring.digits(limbs).into_par_iter().map(encrypt).collect()
}

/// A polynomial split into digits, to be switched, and the parts that are added to the result unswitched.
pub struct Decomposition<'a> {
    ring: &'a Ring,
    poly: &'a Poly,
    kept: &'a [&'a Poly],
    /// Whether `kept` is over the extended primes already, and so takes no factor P.
    is_extended: bool,
    digits: Vec<(Range<usize>, Lifted<'a>)>,
}

impl<'a> Decomposition<'a> {
    pub fn new(ring: &'a Ring, poly: &'a Poly, kept: &'a [&'a Poly]) -> Self {
        let lift = |range: Range<usize>| {
            let (indices, terms) = (range.clone().collect(), poly[range.clone()].to_vec());
            (range, Lifted::scaled(ring, indices, terms, |q| correction(ring, poly.len(), q)))
        };
        let digits = ring.digits(poly.len()).into_par_iter().map(lift).collect();
        Self { ring, poly, kept, is_extended: false, digits }
    }

    /// The same for parts that are over the extended primes.
    pub fn onto_extended(ring: &'a Ring, poly: &'a Poly, kept: &'a [&'a Poly]) -> Self {
        Self { is_extended: true, ..Self::new(ring, poly, kept) }
    }

    /// `P·kept + switch(poly)` over the extended primes, then permuted if the key rotates.
    pub fn switch(&self, key: &SwitchKey) -> Ciphertext {
        self.switch_and_sum(&[key])
    }

    /// The sum of [`Self::switch`] over at least one key, from one extension of the digits.
    pub fn switch_and_sum(&self, keys: &[&SwitchKey]) -> Ciphertext {
        Ciphertext::from_pairs(self.map_primes(|extended| {
            let add = |mut sums: [Limb; 2], terms: [Limb; 2]| {
                sums.iter_mut().zip(&terms).for_each(|(sum, term)| limb::add(extended.q, sum, term));
                sums
            };
            keys.par_iter().map(|key| extended.switch(key)).reduce_with(add).expect("there is a key")
        }))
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
        let extended = self.map_primes(|extended| extended);
        keys.par_iter().map(|key| finish(Ciphertext::from_limbs(extended.len(), |i| extended[i].switch(key)))).collect()
    }

    /// Extends the digits to a few primes at a time, so that `work` gets each prime's while they are in cache.
    pub fn map_primes<T: Send>(&self, work: impl Fn(Extended<'a>) -> T + Sync) -> Vec<T> {
        let (ring, limbs) = (self.ring, self.poly.len());
        let basis = ring.extended(limbs);
        basis::in_groups(basis.len(), |group| {
            let converted = self.digits.iter().map(|(range, digit)| {
                let others = Vec::from_iter(basis[group.clone()].iter().copied().filter(|i| !range.contains(i)));
                (range, digit.coefficients(&others))
            });
            let mut converted: Vec<_> = converted.collect();
            let extend = |position: usize| {
                let index = basis[position];
                let q = ring.primes[index].q;
                let converted = converted
                    .iter_mut()
                    .map(|(range, others)| (!range.contains(&index)).then(|| others.next().expect("it was converted")));
                let transformed = |converted: Option<Limb>| {
                    let is_own = converted.is_none();
                    let mut digit = converted.unwrap_or_else(|| self.poly[index].clone());
                    if !is_own {
                        ring.primes[index].ntt.forward(&mut digit);
                    } else if ring.special_for(limbs) != ring.special() {
                        limb::scale(q, &mut digit, correction(ring, limbs, q));
                    }
                    digit
                };
                // A thread that has run out of primes helps with these.
                let digits = Vec::from_iter(converted).into_par_iter().map(transformed).collect();
                let kept = self.kept.iter().filter_map(|poly| poly.get(position)).collect();
                let special = if self.is_extended { 1.0 } else { ring.product(ring.special_for(limbs), q) };
                Extended { ring, q, index, special, digits, kept }
            };
            group.clone().map(extend).map(&work).collect()
        })
    }
}

/// The inverse of the special primes that `limbs` primes do without.
fn correction(ring: &Ring, limbs: usize, q: Modulus) -> f64 {
    q.invert(ring.product(ring.special_for(limbs).end..ring.special().end, q))
}

/// A decomposition modulo one prime.
pub struct Extended<'a> {
    ring: &'a Ring,
    pub q: Modulus,
    pub index: usize,
    /// The factor of the kept parts, which is the product of the special primes in use unless they have it already.
    pub special: f64,
    digits: Vec<Limb>,
    kept: Vec<&'a Limb>,
}

impl Extended<'_> {
    fn switch(&self, key: &SwitchKey) -> [Limb; 2] {
        let sources = key.rotation.as_ref().map(|(_, sources)| (self.q.arch, &sources[..]));
        Limb::by_tiles(self.ring.degree, sources, |start, sums| self.switch_tile(key, start, sums))
    }

    /// Writes the switched residues from `start` on, before any permutation, over zeros.
    pub fn switch_tile(&self, key: &SwitchKey, start: usize, mut sums: [&mut [f64]; 2]) {
        let Self { q, index, special, .. } = *self;
        for (sum, kept) in sums.iter_mut().zip(&self.kept) {
            limb::update(q, sum, [&kept[start..]], move |_, [x]| q.mul(x, special));
        }
        let position = index.checked_sub(self.ring.chain_length).map_or(index, |number| key.limbs + number);
        key.columns[position].add_products(q, sums, start, &self.digits, key.seeds.len());
    }
}
