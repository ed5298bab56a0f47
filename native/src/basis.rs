//! Moving a polynomial between sets of primes: exact base conversion, and division with rounding.

use rayon::prelude::*;

use crate::limb::{self, Limb};
use crate::ring::{Poly, Ring};

/// The centred representative of a polynomial modulo a product D of primes d, as
/// `Σ terms[d] · D/d - overflow · D`, ready to be reduced modulo any other prime.
pub struct Lifted<'a> {
    ring: &'a Ring,
    indices: Vec<usize>,
    terms: Vec<Limb>,
    /// Absent for a single prime, whose residues are centred already.
    overflow: Option<Limb>,
}

impl<'a> Lifted<'a> {
    pub fn new(ring: &'a Ring, indices: Vec<usize>, mut terms: Vec<Limb>) -> Self {
        terms.par_iter_mut().zip(&indices).for_each(|(term, &index)| {
            let prime = &ring.primes[index];
            let cofactor = ring.product(others(&indices, index), prime.q);
            prime.ntt.inverse(term, prime.q.invert(cofactor));
        });
        let overflow = (terms.len() > 1).then(|| {
            let mut sum = Limb::zeros(ring.degree);
            for (term, &index) in terms.iter().zip(&indices) {
                let q = ring.primes[index].q;
                let reciprocal = (q.prime as f64).recip();
                limb::update(q, &mut sum, [term], move |sum, [x]| x.mul_add(reciprocal, sum));
            }
            limb::update(ring.primes[0].q, &mut sum, [], |sum, []| sum.round_ties_even());
            sum
        });
        Self { ring, indices, terms, overflow }
    }

    /// The limb for prime `target`, in the NTT domain. It is not reduced, as every use is in a product.
    pub fn limb(&self, target: usize) -> Limb {
        let mut limb = self.coefficients(target);
        self.ring.primes[target].ntt.forward_unreduced(&mut limb);
        limb
    }

    fn coefficients(&self, target: usize) -> Limb {
        let Some(overflow) = &self.overflow else {
            return self.terms[0].clone();
        };
        let (ring, prime) = (self.ring, &self.ring.primes[target]);
        let cofactors = self.indices.iter().map(|&index| ring.product(others(&self.indices, index), prime.q));
        let correction = (-ring.product(self.indices.iter().copied(), prime.q), &overflow[..]);
        let terms = cofactors.zip(self.terms.iter().map(|term| &term[..])).chain([correction]);
        let mut limb = Limb::zeros(ring.degree);
        limb::add_multiples(prime.q, &mut limb, terms);
        limb
    }
}

fn others(indices: &[usize], index: usize) -> impl Iterator<Item = usize> {
    indices.iter().copied().filter(move |&other| other != index)
}

/// Divides a polynomial over the primes `basis` by all but the first `kept`, to the nearest integer.
/// Rescaling, the last step of key switching, and both at once are this one operation.
pub fn divide(ring: &Ring, mut poly: Poly, basis: &[usize], kept: usize) -> Poly {
    let divisors = &basis[kept..];
    let remainder = Lifted::new(ring, divisors.to_vec(), poly.split_off(kept));
    let quotient = |(index, limb): (usize, Limb)| {
        let q = ring.primes[index].q;
        let inverse = q.invert(ring.product(divisors.iter().copied(), q));
        let mut result = remainder.limb(index);
        limb::update(q, &mut result, [&limb], move |rest, [x]| q.mul_reduced(x - rest, inverse));
        result
    };
    poly.into_par_iter().enumerate().map(quotient).collect()
}

/// The centred coefficients of a polynomial, by Garner's mixed radix. Its digits are centred too,
/// so the upper digits of a small coefficient are zero and cost no precision.
pub fn coefficients(ring: &Ring, mut poly: Poly) -> Limb {
    for index in 0..poly.len() {
        let prime = &ring.primes[index];
        let (q, (digits, rest)) = (prime.q, poly.split_at_mut(index));
        prime.ntt.inverse(&mut rest[0], 1.0);
        for (digit, lower) in digits.iter().zip(&ring.primes) {
            let inverse = q.invert(q.product([lower.q.prime]));
            limb::update(q, &mut rest[0], [digit], move |x, [digit]| q.mul_reduced(x - digit, inverse));
        }
    }
    let mut value = Limb::zeros(ring.degree);
    for (digit, prime) in poly.iter().zip(&ring.primes).rev() {
        let radix = prime.q.prime as f64;
        limb::update(prime.q, &mut value, [digit], move |value, [digit]| value.mul_add(radix, digit));
    }
    value
}
