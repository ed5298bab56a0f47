//! A few doubles at a time in vector registers, on each instruction set.
//!
//! The compiler vectorizes a plain loop over residues well. Sums that stay in registers, and shuffles, need these.

use std::ops::{Add, Mul, Range, Sub};

use bytemuck::{Pod, Zeroable, cast, cast_slice, cast_slice_mut};
use pulp::{Arch, Scalar, Simd};

/// How many bytes a stream is fetched ahead. The processor's own prefetcher loses track of a dozen streams.
const AHEAD: usize = 1024;
pub const MOST_LANES: usize = 16;

/// Compiles a block once for each instruction set, and runs the copy that `arch` names, with `isa` as its [`Isa`].
/// Whatever the block calls has to be `#[inline(always)]` to be vectorized with it.
#[macro_export]
macro_rules! vectorized {
    ($arch:expr, |$isa:ident| $body:block) => {
        match $arch {
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V4($isa) => $crate::vectorized!(@on $isa, $body),
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V3($isa) => $crate::vectorized!(@on $isa, $body),
            #[cfg(target_arch = "aarch64")]
            pulp::Arch::Neon($isa) => $crate::vectorized!(@on $isa, $body),
            _ => {
                let $isa = pulp::Scalar;
                $crate::vectorized!(@on $isa, $body)
            }
        }
    };
    ($arch:expr, $body:block) => {
        $crate::vectorized!($arch, |isa| $body)
    };
    (@on $isa:ident, $body:block) => {
        $crate::lanes::dispatch(
            $isa,
            #[inline(always)]
            || $body,
        )
    };
}

/// The instruction set, or none if its lanes may be wider than `length`.
pub fn within(arch: Arch, length: usize) -> Arch {
    if length < MOST_LANES { Arch::Scalar } else { arch }
}

// The bound makes the closure `FnOnce`; an `FnMut` one is called through a shim that is not inlined.
#[inline(always)]
pub fn dispatch<T>(isa: impl Simd, body: impl FnOnce() -> T) -> T {
    isa.vectorize(body)
}

/// A double, or [`Lanes`] of them.
pub trait Real: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> {
    /// A constant of the same kind.
    fn constant(self, value: f64) -> Self;

    /// `self + a·b`, rounded once.
    fn plus_product(self, a: Self, b: Self) -> Self;

    /// `self - a·b`, rounded once.
    fn minus_product(self, a: Self, b: Self) -> Self;
}

impl Real for f64 {
    #[inline(always)]
    fn constant(self, value: f64) -> Self {
        value
    }

    #[inline(always)]
    fn plus_product(self, a: Self, b: Self) -> Self {
        a.mul_add(b, self)
    }

    #[inline(always)]
    fn minus_product(self, a: Self, b: Self) -> Self {
        (-a).mul_add(b, self)
    }
}

/// An instruction set. The shuffles that are given here suit any, and x86 has faster ones.
pub trait Isa: Simd {
    /// Two vectors, or four doubles. With a pair of sums, that keeps all the multipliers busy.
    type Vectors: Pod;

    /// The number of lanes, which divides every ring degree.
    const WIDTH: usize = size_of::<Self::Vectors>() / size_of::<f64>();

    /// Takes each four lanes of these as a 4 × 4 matrix, and transposes it.
    #[inline(always)]
    fn transpose(self, [a, b, c, d]: [Lanes<Self>; 4]) -> [Lanes<Self>; 4] {
        let rows = [a.doubles(), b.doubles(), c.doubles(), d.doubles()];
        four(|column| self.lanes(|i| rows[i % 4][i / 4 * 4 + column]))
    }

    /// Takes consecutive blocks of 16 doubles, and returns the first quarter of each, the second, and so on.
    #[inline(always)]
    fn quarters(self, blocks: [Lanes<Self>; 4]) -> [Lanes<Self>; 4] {
        blocks
    }

    /// Undoes [`Self::quarters`].
    #[inline(always)]
    fn blocks(self, quarters: [Lanes<Self>; 4]) -> [Lanes<Self>; 4] {
        quarters
    }

    /// The values at these places, which lie in one aligned run of as many.
    #[inline(always)]
    fn gather(self, values: &[f64], places: &[u32]) -> Lanes<Self> {
        let places = &places[..Self::WIDTH];
        self.lanes(|i| values[places[i] as usize & (values.len() - 1)])
    }

    /// Where the lanes of a range start.
    #[inline(always)]
    fn starts(self, range: Range<usize>) -> impl Iterator<Item = usize> {
        (0..range.len() / Self::WIDTH).map(move |number| range.start + number * Self::WIDTH)
    }

    #[inline(always)]
    fn width(self) -> usize {
        Self::WIDTH
    }

    #[inline(always)]
    fn lanes(self, lane: impl Fn(usize) -> f64) -> Lanes<Self> {
        let mut vectors = [Self::Vectors::zeroed()];
        for (i, double) in cast_slice_mut(&mut vectors).iter_mut().enumerate() {
            *double = lane(i);
        }
        Lanes(self, vectors[0])
    }

    #[inline(always)]
    fn splat(self, value: f64) -> Lanes<Self> {
        let mut vectors = [Self::Vectors::zeroed()];
        cast_slice_mut(&mut vectors).fill(self.splat_f64s(value));
        Lanes(self, vectors[0])
    }

    /// The values from `start` on.
    #[inline(always)]
    fn load(self, values: &[f64], start: usize) -> Lanes<Self> {
        Lanes(self, cast_slice(&values[start..][..Self::WIDTH])[0])
    }

    /// The same for values that are not in the cache, and are read in order.
    #[inline(always)]
    fn stream<T: Copy + Into<f64>>(self, values: &[T], start: usize) -> Lanes<Self> {
        let values = &values[start..][..Self::WIDTH];
        prefetch(values);
        self.lanes(|i| values[i].into())
    }

    /// The first values of a stream, each in `RUN` lanes.
    #[inline(always)]
    fn spread<const RUN: usize>(self, values: &[f64]) -> Lanes<Self> {
        let values = &values[..Self::WIDTH.div_ceil(RUN)];
        prefetch(values);
        self.lanes(|i| values[i / RUN])
    }
}

/// Fetches as many bytes as these values have, from further on.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
fn prefetch<T>(values: &[T]) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..size_of_val(values)).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch reads nothing, and takes any address.
        #[allow(unused_unsafe)]
        unsafe {
            _mm_prefetch::<_MM_HINT_T0>(values.as_ptr().wrapping_byte_add(AHEAD + offset).cast());
        }
    }
}

/// Unlike `std::array::from_fn`, this is always inlined.
#[inline(always)]
fn four<T>(item: impl Fn(usize) -> T) -> [T; 4] {
    [item(0), item(1), item(2), item(3)]
}

impl Isa for Scalar {
    type Vectors = [f64; 4];
}

#[cfg(target_arch = "aarch64")]
impl Isa for pulp::aarch64::Neon {
    type Vectors = [Self::f64s; 2];
}

#[cfg(target_arch = "x86_64")]
mod x86;

#[derive(Clone, Copy)]
pub struct Lanes<S: Isa>(S, S::Vectors);

impl<S: Isa> Lanes<S> {
    #[inline(always)]
    pub fn part<const N: usize>(self, number: usize) -> [f64; N] {
        self.doubles().as_chunks().0[number]
    }

    #[inline(always)]
    fn doubles(&self) -> &[f64] {
        cast_slice(std::slice::from_ref(&self.1))
    }

    #[inline(always)]
    pub fn store(self, values: &mut [f64], start: usize) {
        cast_slice_mut(&mut values[start..][..S::WIDTH])[0] = self.1;
    }

    /// Applies an instruction to each vector of three operands.
    #[inline(always)]
    fn with(self, a: Self, b: Self, instruction: impl Fn(S::f64s, S::f64s, S::f64s) -> S::f64s) -> Self {
        let (mut result, a, b) = ([self.1], [a.1], [b.1]);
        for ((x, &a), &b) in cast_slice_mut(&mut result).iter_mut().zip(cast_slice(&a)).zip(cast_slice(&b)) {
            *x = instruction(*x, a, b);
        }
        Self(self.0, cast(result))
    }
}

macro_rules! operators {
    ($($name:ident, $method:ident, $instruction:ident;)*) => {$(
        impl<S: Isa> $name for Lanes<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.with(other, other, #[inline(always)] |x, y, _| self.0.$instruction(x, y))
            }
        }
    )*};
}

operators! {
    Add, add, add_f64s;
    Sub, sub, sub_f64s;
    Mul, mul, mul_f64s;
}

impl<S: Isa> Real for Lanes<S> {
    #[inline(always)]
    fn constant(self, value: f64) -> Self {
        self.0.splat(value)
    }

    #[inline(always)]
    fn plus_product(self, a: Self, b: Self) -> Self {
        self.with(
            a,
            b,
            #[inline(always)]
            |x, a, b| self.0.mul_add_f64s(a, b, x),
        )
    }

    #[inline(always)]
    fn minus_product(self, a: Self, b: Self) -> Self {
        self.with(
            a,
            b,
            #[inline(always)]
            |x, a, b| self.0.negate_mul_add_f64s(a, b, x),
        )
    }
}
