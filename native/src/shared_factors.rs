//! Sums of products of ciphertexts in which each factor serves many terms, as the blocks of two matrices do.
//!
//! As in a GEMM, the lanes in use of all factors are first copied side by side, where the cache holds them.

use std::collections::HashMap;
use std::ptr;

use crate::dot::{self, Dot};
use crate::encryption::Ciphertext;
use crate::interruption::checkpoint;
use crate::lanes::Isa;
use crate::limb::{Builder, Limb};
use crate::ring::Ring;
use crate::vectorized;

/// Copying pays once a factor serves this many terms.
const LEAST_USES: usize = 6;
/// The residues of each limb that are copied at a time.
const RUN: usize = 64;

pub struct SharedFactors<'a> {
    factors: Vec<&'a Ciphertext>,
    /// Each term has the numbers of its two factors.
    sums: Vec<Vec<[u32; 2]>>,
}

impl<'a> SharedFactors<'a> {
    /// Returns `None` if the terms share too little.
    pub fn of(sums: &[Vec<(&'a Ciphertext, &'a Ciphertext)>]) -> Option<Self> {
        if sums.len() < LEAST_USES {
            return None;
        }
        let (mut factors, mut numbers) = (Vec::new(), HashMap::new());
        let mut number = |x: &'a Ciphertext| {
            *numbers.entry(ptr::from_ref(x)).or_insert_with(|| {
                factors.push(x);
                factors.len() as u32 - 1
            })
        };
        let mut numbered = |terms: &Vec<_>| Vec::from_iter(terms.iter().map(|&(x, y)| [number(x), number(y)]));
        let sums = Vec::from_iter(sums.iter().map(&mut numbered));
        (2 * sums.iter().map(Vec::len).sum::<usize>() >= LEAST_USES * factors.len()).then_some(Self { factors, sums })
    }

    /// The three coefficients of each sum, modulo one prime.
    pub fn tensors(&self, ring: &Ring, index: usize) -> Vec<[Limb; 3]> {
        let (q, limbs) = (ring.primes[index].q, Vec::from_iter(self.factors.iter().map(|x| x.limb(index))));
        let mut results = Vec::from_iter(self.sums.iter().map(|_| [(); 3].map(|()| Builder::new(ring.degree))));
        let (most, run) = (q.dot_terms(q), RUN.min(ring.degree));
        vectorized!(q.arch, |isa| {
            let mut copies = vec![[isa.splat(0.0); 2]; run / isa.width() * limbs.len()];
            for first in (0..ring.degree).step_by(run) {
                checkpoint();
                for (number, [b, a]) in limbs.iter().enumerate() {
                    for (step, start) in isa.starts(first..first + run).enumerate() {
                        copies[step * limbs.len() + number] = [isa.load(b, start), isa.load(a, start)];
                    }
                }
                for copies in copies.chunks_exact(limbs.len()) {
                    for ([constant, linear, quadratic], terms) in results.iter_mut().zip(&self.sums) {
                        let mut sums = [isa.splat(0.0); 3];
                        for batch in terms.chunks(most / 2) {
                            let mut dots = [Dot::new(q, sums[0]), Dot::new(q, sums[1]), Dot::new(q, sums[2])];
                            for &[x, y] in batch {
                                dot::add_tensor(&mut dots, copies[x as usize], copies[y as usize]);
                            }
                            sums = [dots[0].reduced(q), dots[1].reduced(q), dots[2].reduced(q)];
                        }
                        constant.push(sums[0]);
                        linear.push(sums[1]);
                        quadratic.push(sums[2]);
                    }
                }
            }
        });
        Vec::from_iter(results.into_iter().map(|parts| parts.map(Builder::finish)))
    }
}
