//! Encoded constants, and their products with ciphertexts.

use rayon::prelude::*;

use crate::dot::{Dot, Term};
use crate::encoding::Coefficients;
use crate::lanes::{self, Isa, Lanes};
use crate::ring::{Poly, Ring};

/// Slots with a short period are a polynomial of a subring, whose transform repeats each value over a run. Only one
/// value of each run is kept.
pub struct Plaintext(pub Poly);

impl Plaintext {
    pub fn new(ring: &Ring, message: &Coefficients, basis: &[usize]) -> Self {
        let limb = |&index: &usize| {
            let mut limb = message.small(ring.primes[index].q);
            ring.primes[index].ntt.forward(&mut limb);
            limb
        };
        Self(basis.par_iter().map(limb).collect())
    }

    /// X^(N/2), which multiplies every slot by i without a rescale.
    pub fn imaginary_unit(ring: &Ring, limbs: usize) -> Self {
        let mut monomial = [0.0; 16];
        monomial[8] = 1.0;
        Self((0..limbs).map(|index| ring.transform(index, &monomial)).collect())
    }
}

/// One limb of a plaintext, which is read as if it had all the residues of the ring.
#[derive(Clone, Copy)]
pub struct Repeated<'a> {
    values: &'a [f64],
    /// The logarithm of how often each value is repeated.
    shift: u32,
}

impl<'a> Repeated<'a> {
    pub fn new(ring: &Ring, values: &'a [f64]) -> Self {
        Self { values, shift: (ring.degree / values.len()).ilog2() }
    }

    /// The residues from `start` on.
    #[inline(always)]
    pub fn stream<S: Isa>(self, isa: S, start: usize) -> Lanes<S> {
        let values = &self.values[start >> self.shift..];
        // A constant run compiles to a shuffle.
        match self.shift {
            0 => isa.stream(values, 0),
            1 => isa.spread::<2>(values),
            2 => isa.spread::<4>(values),
            3 => isa.spread::<8>(values),
            _ => isa.spread::<{ lanes::MOST_LANES }>(values),
        }
    }
}

impl Term<2> for (Repeated<'_>, [&[f64]; 2]) {
    #[inline(always)]
    fn add_to<S: Isa>(&self, isa: S, [first, second]: &mut [Dot<Lanes<S>>; 2], start: usize) {
        let (plain, [b, a]) = (self.0.stream(isa, start), self.1);
        first.add(plain, isa.stream(b, start));
        second.add(plain, isa.stream(a, start));
    }
}
