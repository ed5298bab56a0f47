//! Moving a polynomial between sets of primes: exact base conversion, and division with rounding.

use std::ops::Range;

use rayon::prelude::*;

use crate::dot::Dot;
use crate::interruption::checkpoint;
use crate::lanes::{self, Isa, Real};
use crate::limb::{self, Builder, Limb};
use crate::modulus::{Modulus, rounded_product};
use crate::ring::{Poly, Prime, Ring};
use crate::vectorized;

const MOST_IN_A_GROUP: usize = 6;

/// The centred representative of a polynomial modulo a product D of primes d, as
/// `Σ terms[d] · D/d - overflow · D`, ready to be reduced modulo any other prime.
pub struct Lifted<'a> {
    ring: &'a Ring,
    indices: Vec<usize>,
    terms: Vec<Limb>,
}

impl<'a> Lifted<'a> {
    pub fn new(ring: &'a Ring, indices: Vec<usize>, terms: Vec<Limb>) -> Self {
        Self::scaled(ring, indices, terms, |_| 1.0)
    }

    /// Multiplies the polynomial by `factor` first.
    pub fn scaled(
        ring: &'a Ring,
        indices: Vec<usize>,
        terms: Vec<Limb>,
        factor: impl Fn(Modulus) -> f64 + Sync,
    ) -> Self {
        Self::weighted(ring, indices, terms, |prime, term, weight| {
            prime.ntt.inverse(term, prime.q.mul_reduced(weight, factor(prime.q)));
        })
    }

    /// Takes coefficients, where the others take NTT values.
    pub fn from_coefficients(ring: &'a Ring, indices: Vec<usize>, terms: Vec<Limb>) -> Self {
        Self::weighted(ring, indices, terms, |prime, term, weight| limb::scale(prime.q, term, weight))
    }

    /// `weigh` turns each limb into coefficients times a weight, which is the inverse of D/d.
    fn weighted(
        ring: &'a Ring,
        indices: Vec<usize>,
        mut terms: Vec<Limb>,
        weigh: impl Fn(&Prime, &mut Limb, f64) + Sync,
    ) -> Self {
        terms.par_iter_mut().zip(&indices).for_each(|(term, &index)| {
            let prime = &ring.primes[index];
            weigh(prime, term, prime.q.invert(ring.product(others(&indices, index), prime.q)));
        });
        Self { ring, indices, terms }
    }

    /// The coefficients modulo each target prime. One sweep over the terms serves all, as reading them is the cost.
    pub fn coefficients(&self, targets: &[usize]) -> impl Iterator<Item = Limb> + use<> {
        // The residues of a single prime are centred already.
        if self.terms.len() == 1 || targets.is_empty() {
            return vec![self.terms[0].clone(); targets.len()].into_iter();
        }
        checkpoint();
        let (ring, count) = (self.ring, self.terms.len());
        let sources = Vec::from_iter(self.indices.iter().map(|&index| ring.primes[index].q));
        let widest = *sources.iter().max_by_key(|q| q.prime).expect("there are terms");
        let terms = Vec::from_iter(self.terms.iter().zip(&sources).map(|(x, q)| (&x[..], (q.prime as f64).recip())));
        let target = |&index: &usize| {
            let q = ring.primes[index].q;
            let cofactors = self.indices.iter().map(|&index| ring.product(others(&self.indices, index), q));
            let weights = Vec::from_iter(cofactors.chain([-ring.product(self.indices.iter().copied(), q)]));
            (q, q.dot_terms(widest), weights, Builder::new(ring.degree))
        };
        let mut targets = Vec::from_iter(targets.iter().map(target));
        vectorized!(lanes::within(widest.arch, ring.degree / 2), |isa| {
            // All limbs would take the same places in the first cache, so the lanes in use are copied out of them.
            let (zeros, width) = ([isa.splat(0.0); 2], isa.width());
            let mut parts = vec![zeros; count + 1];
            for start in (0..ring.degree).step_by(2 * width) {
                let [mut x, mut y] = zeros;
                for (part, &(term, reciprocal)) in parts.iter_mut().zip(&terms) {
                    *part = [isa.stream(term, start), isa.stream(term, start + width)];
                    (x, y) = (
                        x.plus_product(part[0], isa.splat(reciprocal)),
                        y.plus_product(part[1], isa.splat(reciprocal)),
                    );
                }
                parts[count] = [rounded_product(x, 1.0), rounded_product(y, 1.0)];
                for &mut (q, most, ref weights, ref mut result) in &mut targets {
                    let [mut x, mut y] = zeros;
                    for (weights, parts) in weights.chunks(most).zip(parts.chunks(most)) {
                        let (mut first, mut second) = (Dot::new(q, x), Dot::new(q, y));
                        for (&weight, part) in weights.iter().zip(parts) {
                            first.add(part[0], isa.splat(weight));
                            second.add(part[1], isa.splat(weight));
                        }
                        (x, y) = (first.reduced(q), second.reduced(q));
                    }
                    result.push(x);
                    result.push(y);
                }
            }
        });
        Vec::from_iter(targets.into_iter().map(|(.., result)| result.finish())).into_iter()
    }
}

fn others(indices: &[usize], index: usize) -> impl Iterator<Item = usize> {
    indices.iter().copied().filter(move |&other| other != index)
}

/// Runs `work` in parallel on groups of `count` primes, which are as large as leaves every thread some.
pub fn in_groups<T: Send>(count: usize, work: impl Fn(Range<usize>) -> Vec<T> + Sync) -> Vec<T> {
    let groups = count.div_ceil(MOST_IN_A_GROUP).next_multiple_of(rayon::current_num_threads()).min(count);
    (0..groups).into_par_iter().flat_map_iter(|i| work(i * count / groups..(i + 1) * count / groups)).collect()
}

/// Divides a polynomial over the primes `basis` by all but the first `kept`, to the nearest integer.
/// Rescaling, the last step of key switching, and both at once are this one operation.
pub fn divide(ring: &Ring, mut poly: Poly, basis: &[usize], kept: usize) -> Poly {
    let divisors = &basis[kept..];
    let remainder = Lifted::new(ring, divisors.to_vec(), poly.split_off(kept));
    let quotient = |(index, mut result): (usize, Limb)| {
        let prime = &ring.primes[index];
        let (q, inverse) = (prime.q, prime.q.invert(ring.product(divisors.iter().copied(), prime.q)));
        prime.ntt.forward(&mut result);
        limb::update(q, &mut result, [&poly[index]], move |rest, [x]| q.mul_reduced(x - rest, inverse));
        result
    };
    in_groups(kept, |group| group.clone().zip(remainder.coefficients(&basis[group])).map(quotient).collect())
}

/// The digits of a polynomial's centred coefficients in Garner's mixed radix, from the lowest. They are centred too.
pub fn mixed_radix(ring: &Ring, mut poly: Poly) -> Vec<Limb> {
    for index in 0..poly.len() {
        let prime = &ring.primes[index];
        let (q, (digits, rest)) = (prime.q, poly.split_at_mut(index));
        prime.ntt.inverse(&mut rest[0], 1.0);
        for (digit, lower) in digits.iter().zip(&ring.primes) {
            let inverse = q.invert(q.product([lower.q.prime]));
            limb::update(q, &mut rest[0], [digit], move |x, [digit]| q.mul_reduced(x - digit, inverse));
        }
    }
    poly
}

/// The centred coefficients of a polynomial. The upper digits of a small one are zero, and so cost no precision.
pub fn coefficients(ring: &Ring, poly: Poly) -> Limb {
    let mut value = Limb::zeros(ring.degree);
    for (digit, prime) in mixed_radix(ring, poly).iter().zip(&ring.primes).rev() {
        let radix = prime.q.prime as f64;
        limb::update(prime.q, &mut value, [digit], move |value, [digit]| value.mul_add(radix, digit));
    }
    value
}
