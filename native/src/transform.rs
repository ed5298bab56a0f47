//! A complex matrix times the slots, by diagonals with double hoisting: the baby steps share a decomposition, and
//! all sums stay over the special primes until one last division, which rescales too.

use std::borrow::Cow;

use rayon::prelude::*;

use crate::basis;
use crate::encoding::Coefficients;
use crate::encryption::Ciphertext;
use crate::evaluate::add_over;
use crate::keyswitch::{Decomposition, SwitchKey};
use crate::limb::{self, Limb};
use crate::ring::{Poly, Ring};

/// Over the extended primes. Slots with a short period are a polynomial of a subring, whose transform repeats each
/// value over a run, so only one value of each run is kept.
pub struct Diagonal(pub Poly);

impl Diagonal {
    pub fn new(ring: &Ring, subring: &Coefficients, limbs: usize) -> Self {
        let limb = |index: usize| {
            let mut limb = subring.reduced(ring.primes[index].q);
            ring.primes[index].ntt.forward(&mut limb);
            limb
        };
        Self(ring.extended(limbs).into_par_iter().map(limb).collect())
    }

    fn tile(&self, position: usize, degree: usize, start: usize, length: usize) -> Cow<'_, [f64]> {
        let (values, run) = (&self.0[position], degree / self.0[position].len());
        if run == 1 {
            return Cow::Borrowed(&values[start..start + length]);
        }
        let mut tile = vec![0.0; length];
        tile.chunks_mut(run).zip(&values[start / run..]).for_each(|(part, &value)| part.fill(value));
        Cow::Owned(tile)
    }
}

/// The diagonals of one giant step, each with the number of its baby step. Number 0 does not rotate.
pub type Group<'a> = Vec<(usize, &'a Diagonal)>;

/// Groups that are rotated once, twice and so on by one key. Horner's rule needs no key for the multiples.
pub type Arm<'a> = (&'a SwitchKey, Vec<Group<'a>>);

pub fn transform(ring: &Ring, x: &Ciphertext, babies: &[&SwitchKey], unmoved: &Group, arms: &[Arm]) -> Ciphertext {
    let basis = ring.extended(x.limbs());
    let groups: Vec<_> = arms.iter().flat_map(|(_, groups)| groups).chain([unmoved]).collect();
    let mut sums = group_sums(ring, &basis, &baby_steps(ring, &basis, x, babies), &groups).into_iter();
    let turned: Vec<_> =
        arms.iter().map(|(key, groups)| (key, Vec::from_iter(sums.by_ref().take(groups.len())))).collect();
    let total = turned.into_iter().fold(sums.next().expect("the unmoved group is last"), |total, (key, sums)| {
        let horner = |outer, sum| add_over(ring, &basis, giant_step(ring, &basis, outer, key), &sum);
        let arm = sums.into_iter().rev().reduce(horner).expect("an arm has a group");
        add_over(ring, &basis, giant_step(ring, &basis, arm, key), &total)
    });
    total.divide(ring, &basis, x.limbs() - 1)
}

fn baby_steps(ring: &Ring, basis: &[usize], x: &Ciphertext, keys: &[&SwitchKey]) -> Vec<Ciphertext> {
    let unrotated = Ciphertext::from_limbs(basis.len(), |position| {
        let q = ring.primes[basis[position]].q;
        x.parts.each_ref().map(|part| {
            let mut limb = part.get(position).map_or_else(|| Limb::zeros(ring.degree), Limb::clone);
            limb::scale(q, &mut limb, ring.product(ring.special(), q));
            limb
        })
    });
    let rotated = Decomposition::new(ring, &x.parts[1], &[&x.parts[0]]).switch_each(keys, |rotated| rotated);
    [unrotated].into_iter().chain(rotated).collect()
}

/// A prime at a time, so that its baby steps stay in cache for all groups.
fn group_sums(ring: &Ring, basis: &[usize], babies: &[Ciphertext], groups: &[&Group]) -> Vec<Ciphertext> {
    let sum = |position: usize, group: &Group| {
        Limb::by_tiles(ring.degree, None, |start, sums: [&mut [f64]; 2]| {
            let tiles: Vec<_> =
                group.iter().map(|(_, x)| x.tile(position, ring.degree, start, sums[0].len())).collect();
            let factors = group.iter().map(|&(baby, _)| babies[baby].limb(position).map(|limb| &limb[start..]));
            let terms: Vec<_> = tiles.iter().map(|tile| &tile[..]).zip(factors).collect();
            limb::add_pair_products(ring.primes[basis[position]].q, sums, 0, &terms);
        })
    };
    let all_groups = |position| groups.iter().map(|group| sum(position, group)).collect();
    let by_prime: Vec<Vec<_>> = (0..basis.len()).into_par_iter().map(all_groups).collect();
    (0..groups.len()).map(|group| Ciphertext::from_limbs(basis.len(), |i| by_prime[i][group].clone())).collect()
}

/// Only the part that is switched has to leave the special primes.
fn giant_step(ring: &Ring, basis: &[usize], x: Ciphertext, key: &SwitchKey) -> Ciphertext {
    let [b, a] = x.parts;
    let a = basis::divide(ring, a, basis, basis.len() - ring.special().len());
    let mut result = Decomposition::new(ring, &a, &[]).switch(key);
    let (_, sources) = key.rotation.as_ref().expect("a rotation key");
    result.parts[0].par_iter_mut().zip(b).zip(basis).for_each(|((sum, limb), &index)| {
        limb::add(ring.primes[index].q, sum, &limb.permuted(sources));
    });
    result
}
