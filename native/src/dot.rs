//! Sums of products modulo one prime: the inner loop of key switching, base conversion and all products.
//!
//! A sum stays in registers while its terms go by.

use crate::interruption::checkpoint;
use crate::lanes::{Isa, Lanes, MOST_LANES, Real};
use crate::modulus::Modulus;
use crate::vectorized;

/// A sum of up to [`Modulus::dot_terms`] products.
///
/// `high` gathers the products rounded to the last place of the modulus's anchor, and `low` exactly what that rounding
/// lost. A term takes four operations this way, and seven through [`Modulus::mul`].
#[derive(Clone, Copy)]
pub struct Dot<T> {
    high: T,
    low: T,
}

impl<T: Real> Dot<T> {
    /// The sum may start as large as the prime.
    #[inline(always)]
    pub fn new(q: Modulus, start: T) -> Self {
        Self { high: start.constant(q.anchor), low: start }
    }

    #[inline(always)]
    pub fn add(&mut self, a: T, b: T) {
        let next = self.high.plus_product(a, b);
        (self.high, self.low) = (next, self.low + (self.high - next).plus_product(a, b));
    }

    #[inline(always)]
    pub fn reduced(self, q: Modulus) -> T {
        q.reduce(q.reduce(self.high - self.high.constant(q.anchor)) + self.low)
    }
}

/// A term of `N` sums.
pub trait Term<const N: usize> {
    /// How many products it adds to any one sum.
    const PRODUCTS: usize = 1;

    /// Adds it for the residues from `start` on.
    fn add_to<S: Isa>(&self, isa: S, sums: &mut [Dot<Lanes<S>>; N], start: usize);
}

/// The reduced sums of `initial` and the terms, for the residues from `start` on. `most` is a [`Modulus::dot_terms`].
#[inline(always)]
pub fn sums<S: Isa, T: Term<N>, const N: usize>(
    (isa, q, most): (S, Modulus, usize),
    mut initial: [Lanes<S>; N],
    terms: &[T],
    start: usize,
) -> [Lanes<S>; N] {
    for batch in terms.chunks(most / T::PRODUCTS) {
        let mut dots = [Dot::new(q, initial[0]); N];
        for i in 0..N {
            dots[i] = Dot::new(q, initial[i]);
        }
        for term in batch {
            term.add_to(isa, &mut dots, start);
        }
        for i in 0..N {
            initial[i] = dots[i].reduced(q);
        }
    }
    initial
}

/// Adds the terms to `targets`, which hold the residues from `first` on.
pub fn add_terms<T: Term<N>, const N: usize>(q: Modulus, targets: [&mut [f64]; N], first: usize, terms: &[T]) {
    checkpoint();
    assert!(targets[0].len().is_multiple_of(MOST_LANES));
    let most = q.dot_terms(q);
    vectorized!(q.arch, |isa| {
        for start in isa.starts(0..targets[0].len()) {
            let mut initial = [isa.splat(0.0); N];
            for i in 0..N {
                initial[i] = isa.load(targets[i], start);
            }
            let results = sums((isa, q, most), initial, terms, first + start);
            for i in 0..N {
                results[i].store(targets[i], start);
            }
        }
    })
}

/// `shared · pair[k]` for each of two sums.
impl<T: Copy + Into<f64>> Term<2> for (&[f64], [&[T]; 2]) {
    #[inline(always)]
    fn add_to<S: Isa>(&self, isa: S, [first, second]: &mut [Dot<Lanes<S>>; 2], start: usize) {
        let (shared, [x, y]) = *self;
        let shared = isa.stream(shared, start);
        first.add(shared, isa.stream(x, start));
        second.add(shared, isa.stream(y, start));
    }
}

impl Term<3> for [[&[f64]; 2]; 2] {
    const PRODUCTS: usize = 2;

    #[inline(always)]
    fn add_to<S: Isa>(&self, isa: S, sums: &mut [Dot<Lanes<S>>; 3], start: usize) {
        let [[a, b], [c, d]] = *self;
        add_tensor(sums, [isa.stream(a, start), isa.stream(b, start)], [isa.stream(c, start), isa.stream(d, start)]);
    }
}

/// Adds the three coefficients of `(a + b·s)(c + d·s)`.
#[inline(always)]
pub fn add_tensor<T: Real>([constant, linear, quadratic]: &mut [Dot<T>; 3], [a, b]: [T; 2], [c, d]: [T; 2]) {
    constant.add(a, c);
    linear.add(a, d);
    quadratic.add(b, d);
    linear.add(b, c);
}

/// `factor · values[k]` for each sum.
impl<const N: usize> Term<N> for (f64, [&[f64]; N]) {
    #[inline(always)]
    fn add_to<S: Isa>(&self, isa: S, sums: &mut [Dot<Lanes<S>>; N], start: usize) {
        for (sum, values) in sums.iter_mut().zip(self.1) {
            sum.add(isa.stream(values, start), isa.splat(self.0));
        }
    }
}
