//! The negacyclic number-theoretic transform, in radix 4, with its output in bit-reversed order.
//!
//! Blocks are split depth first, so that only the top passes of a large ring leave the cache.

use crate::interruption::checkpoint;
use crate::lanes::{self, Isa, Lanes, Real};
use crate::modulus::Modulus;
use crate::vectorized;

/// A block of this many residues or fewer fits the first cache with its twiddles.
const CACHED_BLOCK: usize = 1024;

pub struct Ntt {
    q: Modulus,
    forward: Twiddles,
    inverse: Twiddles,
    degree_inverse: f64,
    /// Whether the prime is so small that sums need no reducing on the way, in each direction.
    lazy_forward: bool,
    lazy_inverse: bool,
}

/// Blocks are numbered as in a heap. Block `i` splits in two by `outer[i]`, and its halves split
/// by `left[i]` and `right[i]`. Three arrays let neighbouring blocks load theirs as vectors.
struct Twiddles {
    outer: Vec<f64>,
    left: Vec<f64>,
    right: Vec<f64>,
}

impl Twiddles {
    fn new(q: Modulus, root: f64, degree: usize) -> Self {
        let mut powers = vec![0.0; degree];
        let mut power = 1.0;
        for exponent in 0..degree {
            powers[reverse_bits(exponent, degree)] = power;
            power = q.center(q.mul(power, root) as i64);
        }
        let halves = |side| powers.iter().skip(side).step_by(2).copied().collect();
        Self { left: halves(0), right: halves(1), outer: powers[..degree / 2].to_vec() }
    }
}

pub fn reverse_bits(index: usize, length: usize) -> usize {
    index.reverse_bits() >> (usize::BITS - length.ilog2())
}

impl Ntt {
    pub fn new(q: Modulus, degree: usize) -> Self {
        let root = q.root_of_unity(2 * degree as u64);
        Self {
            q,
            forward: Twiddles::new(q, root, degree),
            inverse: Twiddles::new(q, q.invert(root), degree),
            degree_inverse: q.invert(degree as f64),
            // At most nine passes add 2q each to 2^51, which leaves a factor within 3·2^50.
            lazy_forward: q.bits() <= 45,
            // Each stage at most doubles values that start within q.
            lazy_inverse: q.bits() + degree.ilog2() <= 51,
        }
    }

    /// Takes integers up to 2^51 in magnitude, so residues of another prime need no reduction.
    pub fn forward(&self, values: &mut [f64]) {
        checkpoint();
        if values.len().ilog2().is_multiple_of(2) {
            return self.forward_block(values, 1);
        }
        let (q, twiddle) = (self.q, self.forward.outer[1]);
        let (low, high) = values.split_at_mut(values.len() / 2);
        vectorized!(q.arch, { split_halves(q, low, high, twiddle) });
        self.forward_block(low, 2);
        self.forward_block(high, 3);
    }

    /// Takes reduced residues, and multiplies the result by `factor` on the way.
    pub fn inverse(&self, values: &mut [f64], factor: f64) {
        checkpoint();
        let q = self.q;
        let factor = q.mul_reduced(factor, self.degree_inverse);
        if values.len().ilog2().is_multiple_of(2) {
            self.inverse_block(values, 1);
            return crate::limb::scale(q, values, factor);
        }
        let twiddle = q.mul_reduced(self.inverse.outer[1], factor);
        let (low, high) = values.split_at_mut(values.len() / 2);
        self.inverse_block(low, 2);
        self.inverse_block(high, 3);
        vectorized!(q.arch, { merge_halves(q, low, high, factor, twiddle) });
    }

    fn forward_block(&self, values: &mut [f64], block: usize) {
        let length = values.len();
        if length > CACHED_BLOCK {
            self.split(values, block, length);
            for (i, quarter) in values.chunks_exact_mut(length / 4).enumerate() {
                self.forward_block(quarter, 4 * block + i);
            }
            return;
        }
        for blocks in (0..length.ilog2() - 2).step_by(2).map(|bits| 1 << bits) {
            self.split(values, block * blocks, length / blocks);
        }
    }

    fn inverse_block(&self, values: &mut [f64], block: usize) {
        let length = values.len();
        if length > CACHED_BLOCK {
            for (i, quarter) in values.chunks_exact_mut(length / 4).enumerate() {
                self.inverse_block(quarter, 4 * block + i);
            }
            return self.merge(values, block, length);
        }
        for blocks in (0..length.ilog2() - 2).step_by(2).rev().map(|bits| 1 << bits) {
            self.merge(values, block * blocks, length / blocks);
        }
    }

    fn split(&self, values: &mut [f64], first: usize, length: usize) {
        let pass = if self.lazy_forward { pass::<Split<true>> } else { pass::<Split<false>> };
        pass(self.q, &self.forward, values, first, length);
    }

    fn merge(&self, values: &mut [f64], first: usize, length: usize) {
        let pass = if self.lazy_inverse { pass::<Merge<true>> } else { pass::<Merge<false>> };
        pass(self.q, &self.inverse, values, first, length);
    }
}

trait Butterfly {
    const IS_FORWARD: bool;

    fn apply<T: Real>(q: Modulus, values: [T; 4], twiddles: [T; 3]) -> [T; 4];
}

/// Two Cooley-Tukey stages. Only `a` meets no product, so only it needs reducing: results stay
/// within 2.5q, and factors within 3.5q, unless it is `LAZY`.
struct Split<const LAZY: bool>;

impl<const LAZY: bool> Butterfly for Split<LAZY> {
    const IS_FORWARD: bool = true;

    #[inline(always)]
    fn apply<T: Real>(q: Modulus, [a, b, c, d]: [T; 4], [outer, left, right]: [T; 3]) -> [T; 4] {
        let (a, c, d) = (if LAZY { a } else { q.reduce(a) }, q.mul(c, outer), q.mul(d, outer));
        let (upper, lower) = (q.mul(b + d, left), q.mul(b - d, right));
        [a + c + upper, a + c - upper, a - c + lower, a - c - lower]
    }
}

/// Two Gentleman-Sande stages. Results stay within q, and factors within 4q, unless it is `LAZY`.
struct Merge<const LAZY: bool>;

impl<const LAZY: bool> Butterfly for Merge<LAZY> {
    const IS_FORWARD: bool = false;

    #[inline(always)]
    fn apply<T: Real>(q: Modulus, [a, b, c, d]: [T; 4], [outer, left, right]: [T; 3]) -> [T; 4] {
        let (upper, lower) = (q.mul(a - b, left), q.mul(c - d, right));
        let (first, second) = (a + b, c + d);
        let (a, b) = (first + second, upper + lower);
        let (a, b) = if LAZY { (a, b) } else { (q.reduce(a), q.reduce(b)) };
        [a, b, q.mul(first - second, outer), q.mul(upper - lower, outer)]
    }
}

/// One radix-4 pass over consecutive blocks of `length` residues, numbered from `first`. Blocks of 16 take two passes.
fn pass<B: Butterfly>(q: Modulus, twiddles: &Twiddles, values: &mut [f64], first: usize, length: usize) {
    if length == 16 {
        let arch = lanes::within(q.arch, values.len() / 4);
        return vectorized!(arch, |isa| { short_passes::<B, _>(isa, q, twiddles, values, first) });
    }
    vectorized!(q.arch, |isa| { long_pass::<B, _>(isa, q, twiddles, values, first, length) })
}

#[inline(always)]
fn long_pass<B: Butterfly, S: Isa>(
    isa: S,
    q: Modulus,
    own: &Twiddles,
    values: &mut [f64],
    first: usize,
    length: usize,
) {
    for (block, number) in values.chunks_exact_mut(length).zip(first..) {
        let twiddles = [isa.splat(own.outer[number]), isa.splat(own.left[number]), isa.splat(own.right[number])];
        let (low, high) = block.split_at_mut(length / 2);
        let ((a, b), (c, d)) = (low.split_at_mut(length / 4), high.split_at_mut(length / 4));
        let [a, b, c, d] = [a, b, c, d].map(|quarter| quarter.chunks_exact_mut(S::WIDTH));
        for (((a, b), c), d) in a.zip(b).zip(c).zip(d) {
            apply_in_place(
                isa,
                [a, b, c, d],
                #[inline(always)]
                |quarters| B::apply(q, quarters, twiddles),
            );
        }
    }
}

/// The passes over blocks of 16 and of 4, whose quarters are shorter than the lanes. It gathers them from several blocks.
#[inline(always)]
fn short_passes<B: Butterfly, S: Isa>(isa: S, q: Modulus, own: &Twiddles, values: &mut [f64], first: usize) {
    let Twiddles { outer, left, right } = own;
    for (blocks, number) in values.chunks_exact_mut(4 * S::WIDTH).zip((first..).step_by(S::WIDTH / 4)) {
        let long =
            [isa.spread::<4>(&outer[number..]), isa.spread::<4>(&left[number..]), isa.spread::<4>(&right[number..])];
        let short = [isa.stream(outer, 4 * number), isa.stream(left, 4 * number), isa.stream(right, 4 * number)];
        let (low, high) = blocks.split_at_mut(2 * S::WIDTH);
        let ((a, b), (c, d)) = (low.split_at_mut(S::WIDTH), high.split_at_mut(S::WIDTH));
        apply_in_place(
            isa,
            [a, b, c, d],
            #[inline(always)]
            |blocks| {
                let quarters = isa.quarters(blocks);
                isa.blocks(if B::IS_FORWARD {
                    let [a, b, c, d] = B::apply(q, isa.transpose(B::apply(q, quarters, long)), short);
                    isa.transpose([q.reduce(a), q.reduce(b), q.reduce(c), q.reduce(d)])
                } else {
                    B::apply(q, isa.transpose(B::apply(q, isa.transpose(quarters), short)), long)
                })
            },
        );
    }
}

#[inline(always)]
fn apply_in_place<S: Isa>(isa: S, [a, b, c, d]: [&mut [f64]; 4], function: impl Fn([Lanes<S>; 4]) -> [Lanes<S>; 4]) {
    let results = function([isa.load(a, 0), isa.load(b, 0), isa.load(c, 0), isa.load(d, 0)]);
    results[0].store(a, 0);
    results[1].store(b, 0);
    results[2].store(c, 0);
    results[3].store(d, 0);
}

#[inline(always)]
fn split_halves(q: Modulus, low: &mut [f64], high: &mut [f64], twiddle: f64) {
    for (x, y) in low.iter_mut().zip(high) {
        let (kept, turned) = (q.reduce(*x), q.mul(*y, twiddle));
        (*x, *y) = (kept + turned, kept - turned);
    }
}

#[inline(always)]
fn merge_halves(q: Modulus, low: &mut [f64], high: &mut [f64], factor: f64, twiddle: f64) {
    for (x, y) in low.iter_mut().zip(high) {
        (*x, *y) = (q.mul_reduced(*x + *y, factor), q.mul_reduced(*x - *y, twiddle));
    }
}
