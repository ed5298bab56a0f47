//! A complex matrix times the slots, by diagonals with double hoisting: the baby steps share a decomposition, and
//! all sums stay over the special primes until one last division, which rescales too.

use std::ops::Range;

use bytemuck::Zeroable;
use rayon::prelude::*;

use crate::dot::Dot;
use crate::encryption::Ciphertext;
use crate::evaluate::add_over;
use crate::keyswitch::{Decomposition, Extended};
use crate::lanes::Isa;
use crate::limb::{Builder, Limb, TILE, Tile};
use crate::plaintext::{Plaintext, Repeated};
use crate::ring::Ring;
use crate::switch_key::SwitchKey;
use crate::{basis, vectorized};

/// With fewer primes than this for each thread, the threads share the work on each prime.
const ENOUGH_PRIMES: usize = 4;

/// The diagonals of one giant step over the extended primes, each with the number of its baby step. Number 0 does not
/// rotate.
pub type Group<'a> = Vec<(usize, &'a Plaintext)>;

/// Groups that are rotated once, twice and so on by one key. Horner's rule needs no key for the multiples.
pub type Arm<'a> = (&'a SwitchKey, Vec<Group<'a>>);

/// Each of the `folds` then adds to the sum its rotations by those keys.
pub fn transform(
    ring: &Ring,
    x: &Ciphertext,
    babies: &[&SwitchKey],
    unmoved: &Group,
    arms: &[Arm],
    folds: &[Vec<&SwitchKey>],
) -> Ciphertext {
    let basis = ring.extended(x.limbs());
    let groups: Vec<_> = arms.iter().flat_map(|(_, groups)| groups).chain([unmoved]).collect();
    let (tiles, threads) = (ring.degree.div_ceil(TILE), rayon::current_num_threads());
    let pieces = if basis.len() < ENOUGH_PRIMES * threads { threads.min(tiles) } else { 1 };
    let by_prime = Decomposition::new(ring, &x.parts[1], &[&x.parts[0]]).map_primes(|extended| {
        let piece = |i| group_sums(ring, x, &extended, babies, &groups, i * tiles / pieces..(i + 1) * tiles / pieces);
        let joined = (0..pieces).into_par_iter().map(piece).reduce_with(|mut first, later| {
            first.iter_mut().flatten().zip(later.iter().flatten()).for_each(|(first, later)| first.append(later));
            first
        });
        joined.expect("there is a piece").into_iter().map(|pair| pair.map(Builder::finish))
    });
    let mut sums = transposed(by_prime);
    let turned: Vec<_> =
        arms.iter().map(|(key, groups)| (key, Vec::from_iter(sums.by_ref().take(groups.len())))).collect();
    let total = turned.into_iter().fold(sums.next().expect("the unmoved group is last"), |total, (key, sums)| {
        let horner = |outer, sum| add_over(ring, &basis, rotated(ring, &basis, outer, &[key]), &sum);
        let arm = sums.into_iter().rev().reduce(horner).expect("an arm has a group");
        add_over(ring, &basis, rotated(ring, &basis, arm, &[key]), &total)
    });
    let fold =
        |total: Ciphertext, keys: &Vec<_>| add_over(ring, &basis, rotated(ring, &basis, total.clone(), keys), &total);
    folds.iter().fold(total, fold).divide(ring, &basis, x.limbs() - 1)
}

/// From the groups' sums for each prime, to a ciphertext for each group.
fn transposed(mut by_prime: Vec<impl Iterator<Item = [Limb; 2]>>) -> impl Iterator<Item = Ciphertext> {
    std::iter::from_fn(move || {
        by_prime.iter_mut().map(Iterator::next).collect::<Option<_>>().map(Ciphertext::from_pairs)
    })
}

/// These tiles of each group's sum modulo one prime. The baby steps exist only a tile at a time, and never leave the cache.
fn group_sums<'a>(
    ring: &Ring,
    x: &Ciphertext,
    extended: &Extended,
    keys: &[&SwitchKey],
    groups: &[&Group<'a>],
    tiles: Range<usize>,
) -> Vec<[Builder; 2]> {
    let Extended { q, index, special, .. } = *extended;
    let position = index.checked_sub(ring.chain_length).map_or(index, |number| x.limbs() + number);
    let diagonal = |&(baby, x): &(usize, &'a Plaintext)| (baby, Repeated::new(ring, &x.0[position]));
    let groups = Vec::from_iter(groups.iter().map(|group| Vec::from_iter(group.iter().map(diagonal))));
    let mut results = Vec::from_iter(groups.iter().map(|_| [(); 2].map(|()| Builder::new(ring.degree))));
    let (length, count, mut switched) = (TILE.min(ring.degree), 1 + keys.len(), [Tile::zeroed(); 2]);
    let (unmoved, most) = ((index < x.limbs()).then(|| x.limb(index)), q.dot_terms(q));
    vectorized!(q.arch, |isa| {
        // By lanes and then by baby step, so that all groups find the same lanes in the first cache.
        let zeros = [isa.splat(0.0); 2];
        let mut babies = vec![zeros; length / isa.width() * count];
        for tile in tiles.map(|tile| tile * length) {
            for (baby, key) in (1..).zip(keys) {
                let order = extended.switch_tile(key, tile, &mut switched).expect("a rotation key");
                for (babies, order) in babies.chunks_exact_mut(count).zip(order.chunks_exact(isa.width())) {
                    babies[baby] = [isa.gather(&switched[0].0, order), isa.gather(&switched[1].0, order)];
                }
            }
            for (babies, start) in babies.chunks_exact_mut(count).zip(isa.starts(tile..tile + length)) {
                for (baby, part) in babies[0].iter_mut().zip(unmoved.iter().flatten()) {
                    *baby = q.mul_reduced(isa.stream(part, start), isa.splat(special));
                }
                for (result, terms) in results.iter_mut().zip(&groups) {
                    let [mut b, mut a] = zeros;
                    for batch in terms.chunks(most) {
                        let (mut first, mut second) = (Dot::new(q, b), Dot::new(q, a));
                        for &(baby, diagonal) in batch {
                            let diagonal = diagonal.stream(isa, start);
                            first.add(diagonal, babies[baby][0]);
                            second.add(diagonal, babies[baby][1]);
                        }
                        (b, a) = (first.reduced(q), second.reduced(q));
                    }
                    result[0].push(b);
                    result[1].push(a);
                }
            }
        }
    });
    results
}

/// The sum of its rotations by these keys. Only the part that is switched has to leave the special primes.
fn rotated(ring: &Ring, basis: &[usize], x: Ciphertext, keys: &[&SwitchKey]) -> Ciphertext {
    let [b, a] = x.parts;
    let a = basis::divide(ring, a, basis, basis.partition_point(|&index| index < ring.chain_length));
    Decomposition::onto_extended(ring, &a, &[&b]).switch_and_sum(keys)
}
