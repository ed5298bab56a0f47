//! The negacyclic number-theoretic transform, in radix 4, with its output in bit-reversed order.
//!
//! Blocks are split depth first, so that only the top passes of a large ring leave the cache.

use crate::interruption::checkpoint;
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
        self.forward_with(values, crate::limb::reduce);
    }

    /// Leaves results that suit a first factor of [`Modulus::mul`], even with a reduced residue added.
    pub fn forward_unreduced(&self, values: &mut [f64]) {
        self.forward_with(values, |_, _| ());
    }

    fn forward_with(&self, values: &mut [f64], finish: fn(Modulus, &mut [f64])) {
        checkpoint();
        if values.len().ilog2().is_multiple_of(2) {
            return self.forward_block(values, 1, finish);
        }
        let (q, twiddle) = (self.q, self.forward.outer[1]);
        let (low, high) = values.split_at_mut(values.len() / 2);
        vectorized!(q.arch, { split_halves(q, low, high, twiddle) });
        self.forward_block(low, 2, finish);
        self.forward_block(high, 3, finish);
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

    fn forward_block(&self, values: &mut [f64], block: usize, finish: fn(Modulus, &mut [f64])) {
        let length = values.len();
        if length > CACHED_BLOCK {
            self.split(values, block, length);
            for (i, quarter) in values.chunks_exact_mut(length / 4).enumerate() {
                self.forward_block(quarter, 4 * block + i, finish);
            }
            return;
        }
        for blocks in (0..length.ilog2()).step_by(2).map(|bits| 1 << bits) {
            self.split(values, block * blocks, length / blocks);
        }
        finish(self.q, values);
    }

    fn inverse_block(&self, values: &mut [f64], block: usize) {
        let length = values.len();
        if length > CACHED_BLOCK {
            for (i, quarter) in values.chunks_exact_mut(length / 4).enumerate() {
                self.inverse_block(quarter, 4 * block + i);
            }
            return self.merge(values, block, length);
        }
        for blocks in (0..length.ilog2()).step_by(2).rev().map(|bits| 1 << bits) {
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
    fn apply(q: Modulus, values: [f64; 4], twiddles: [f64; 3]) -> [f64; 4];
}

/// Two Cooley-Tukey stages. Only `a` meets no product, so only it needs reducing: results stay
/// within 2.5q, and factors within 3.5q, unless it is `LAZY`.
struct Split<const LAZY: bool>;

impl<const LAZY: bool> Butterfly for Split<LAZY> {
    #[inline(always)]
    fn apply(q: Modulus, [a, b, c, d]: [f64; 4], [outer, left, right]: [f64; 3]) -> [f64; 4] {
        let (a, c, d) = (if LAZY { a } else { q.reduce(a) }, q.mul(c, outer), q.mul(d, outer));
        let (upper, lower) = (q.mul(b + d, left), q.mul(b - d, right));
        [a + c + upper, a + c - upper, a - c + lower, a - c - lower]
    }
}

/// Two Gentleman-Sande stages. Results stay within q, and factors within 4q, unless it is `LAZY`.
struct Merge<const LAZY: bool>;

impl<const LAZY: bool> Butterfly for Merge<LAZY> {
    #[inline(always)]
    fn apply(q: Modulus, [a, b, c, d]: [f64; 4], [outer, left, right]: [f64; 3]) -> [f64; 4] {
        let (upper, lower) = (q.mul(a - b, left), q.mul(c - d, right));
        let (first, second) = (a + b, c + d);
        let (a, b) = (first + second, upper + lower);
        let (a, b) = if LAZY { (a, b) } else { (q.reduce(a), q.reduce(b)) };
        [a, b, q.mul(first - second, outer), q.mul(upper - lower, outer)]
    }
}

/// One radix-4 pass over consecutive blocks of `length` residues, numbered from `first`.
fn pass<B: Butterfly>(q: Modulus, twiddles: &Twiddles, values: &mut [f64], first: usize, length: usize) {
    let twiddles = [&twiddles.outer[first..], &twiddles.left[first..], &twiddles.right[first..]];
    // Constant lengths unroll, and the shortest vectorizes across blocks instead of within one.
    match length {
        4 => vectorized!(q.arch, { pass_across::<B>(q, values, twiddles) }),
        16 => vectorized!(q.arch, { pass_within::<B>(q, values, twiddles, 16) }),
        64 => vectorized!(q.arch, { pass_within::<B>(q, values, twiddles, 64) }),
        _ => vectorized!(q.arch, { pass_within::<B>(q, values, twiddles, length) }),
    }
}

#[inline(always)]
fn pass_across<B: Butterfly>(q: Modulus, values: &mut [f64], [outer, left, right]: [&[f64]; 3]) {
    let blocks = values.as_chunks_mut::<4>().0;
    let (outer, left, right) = (&outer[..blocks.len()], &left[..blocks.len()], &right[..blocks.len()]);
    for i in 0..blocks.len() {
        blocks[i] = B::apply(q, blocks[i], [outer[i], left[i], right[i]]);
    }
}

#[inline(always)]
fn pass_within<B: Butterfly>(q: Modulus, values: &mut [f64], [outer, left, right]: [&[f64]; 3], length: usize) {
    for (i, block) in values.chunks_exact_mut(length).enumerate() {
        let (low, high) = block.split_at_mut(length / 2);
        let ((a, b), (c, d)) = (low.split_at_mut(length / 4), high.split_at_mut(length / 4));
        radix4::<B>(q, a, b, c, d, [outer[i], left[i], right[i]]);
        // Keeps the compiler from vectorizing across short blocks, at twice the cost in shuffles.
        std::hint::black_box(());
    }
}

#[inline(always)]
fn radix4<B: Butterfly>(q: Modulus, a: &mut [f64], b: &mut [f64], c: &mut [f64], d: &mut [f64], twiddles: [f64; 3]) {
    for (((a, b), c), d) in a.iter_mut().zip(b).zip(c).zip(d) {
        [*a, *b, *c, *d] = B::apply(q, [*a, *b, *c, *d], twiddles);
    }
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
