//! Sums of products of ciphertexts, with integers, with plaintexts or with each other. Nothing is switched or divided here.

use bytemuck::Zeroable;
use rayon::prelude::*;

use crate::dot::{self, Term};
use crate::encryption::Ciphertext;
use crate::interruption::checkpoint;
use crate::lanes::Isa;
use crate::limb::{Builder, Limb, TILE, Tile};
use crate::plaintext::Repeated;
use crate::ring::{Poly, Ring};
use crate::vectorized;

/// Memory serves a few long reads at once far better than many short ones.
const TERMS_AT_ONCE: usize = 7;
const MOST_SUMS_AT_ONCE: usize = 256;

/// `Σ x·integer` for each list of terms.
pub fn with_integers(ring: &Ring, sums: &[Vec<(&Ciphertext, f64)>]) -> Vec<Ciphertext> {
    by_primes(ring, sums, |&(x, integer), i| (ring.primes[i].q.reduce_wide(integer), x.limb(i)), Ciphertext::new)
}

/// `Σ x·plain` for each list of terms.
pub fn with_plaintexts(ring: &Ring, sums: &[Vec<(&Ciphertext, &Poly)>]) -> Vec<Ciphertext> {
    by_primes(ring, sums, |&(x, plain), i| (Repeated::new(ring, &plain[i]), x.limb(i)), Ciphertext::new)
}

/// What `finish` makes of the three coefficients of each `Σ x·y`, as a polynomial in the secret.
pub fn tensors<R: Send>(
    ring: &Ring,
    sums: &[Vec<(&Ciphertext, &Ciphertext)>],
    finish: impl Fn([Poly; 3]) -> R + Sync,
) -> Vec<R> {
    by_primes(ring, sums, |&(x, y), index| [x.limb(index), y.limb(index)], finish)
}

/// Long sums that come together mostly share their factors, as in a product of matrices. So several advance together.
fn by_primes<'a, F: Sync, T: Term<N>, R: Send, const N: usize>(
    ring: &Ring,
    sums: &[Vec<(&'a Ciphertext, F)>],
    term: impl Fn(&(&'a Ciphertext, F), usize) -> T + Sync,
    finish: impl Fn([Poly; N]) -> R + Sync,
) -> Vec<R> {
    let limbs = |terms: &Vec<(&Ciphertext, F)>| terms[0].0.limbs();
    let groups = sums.chunk_by(|x, y| limbs(x) == limbs(y)).flat_map(|alike| {
        let for_each_thread = (alike.len() * limbs(&alike[0])).div_ceil(2 * rayon::current_num_threads());
        alike.chunks(alike[0].len().pow(2).min(for_each_thread).min(MOST_SUMS_AT_ONCE))
    });
    let together = |group: &[Vec<_>]| {
        let for_prime = |index| {
            let sums = group.iter().map(|terms| Vec::from_iter(terms.iter().map(|factors| term(factors, index))));
            by_tiles(ring, index, &Vec::from_iter(sums))
        };
        let mut results = vec![[const { Poly::new() }; N]; group.len()];
        for sums in (0..limbs(&group[0])).into_par_iter().map(for_prime).collect::<Vec<_>>() {
            results.iter_mut().flatten().zip(sums.into_iter().flatten()).for_each(|(poly, limb)| poly.push(limb));
        }
        results.into_par_iter().map(&finish)
    };
    Vec::from_iter(groups).into_par_iter().flat_map(together).collect()
}

/// The sums modulo one prime. A tile of a factor is then still in the cache when a later sum reads it.
fn by_tiles<T: Term<N>, const N: usize>(ring: &Ring, index: usize, sums: &[Vec<T>]) -> Vec<[Limb; N]> {
    let (q, mut partial) = (ring.primes[index].q, [Tile::zeroed(); N]);
    let mut results = Vec::from_iter(sums.iter().map(|_| [(); N].map(|()| Builder::new(ring.degree))));
    let most = q.dot_terms(q);
    for tile in (0..ring.degree).step_by(TILE) {
        checkpoint();
        for (result, terms) in results.iter_mut().zip(sums) {
            let batches = terms.chunks(TERMS_AT_ONCE / T::PRODUCTS);
            let last = batches.len() - 1;
            for (number, batch) in batches.enumerate() {
                vectorized!(q.arch, |isa| {
                    for start in isa.starts(0..TILE.min(ring.degree)) {
                        let mut sums = [isa.splat(0.0); N];
                        for i in (0..N).filter(|_| number > 0) {
                            sums[i] = isa.load(&partial[i].0, start);
                        }
                        let sums = dot::sums((isa, q, most), sums, batch, tile + start);
                        for i in 0..N {
                            if number == last {
                                result[i].push(sums[i])
                            } else {
                                sums[i].store(&mut partial[i].0, start)
                            }
                        }
                    }
                })
            }
        }
    }
    Vec::from_iter(results.into_iter().map(|parts| parts.map(Builder::finish)))
}
