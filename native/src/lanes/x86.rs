//! The shuffles of AVX2 and AVX-512, which the compiler does not find by itself.

use bytemuck::cast;
use pulp::x86::{V3, V4};
use pulp::{f64x4, f64x8};

use super::{Isa, Lanes, prefetch};

/// Applies a two-source shuffle, given with all but its sources, to each vector of two lanes.
macro_rules! zip {
    ($x:expr, $y:expr, |$a:ident, $b:ident| $shuffle:expr) => {{
        let isa = $x.0;
        let [($a, $b), second] = [(cast($x.1[0]), cast($y.1[0])), (cast($x.1[1]), cast($y.1[1]))];
        let first = cast($shuffle);
        let ($a, $b) = second;
        Lanes(isa, [first, cast($shuffle)])
    }};
}

impl Isa for V3 {
    type Vectors = [f64x4; 2];

    #[inline(always)]
    fn transpose(self, [a, b, c, d]: [Lanes<Self>; 4]) -> [Lanes<Self>; 4] {
        let avx = self.avx;
        let evens = [zip!(a, b, |x, y| avx._mm256_unpacklo_pd(x, y)), zip!(c, d, |x, y| avx._mm256_unpacklo_pd(x, y))];
        let odds = [zip!(a, b, |x, y| avx._mm256_unpackhi_pd(x, y)), zip!(c, d, |x, y| avx._mm256_unpackhi_pd(x, y))];
        [
            zip!(evens[0], evens[1], |x, y| avx._mm256_permute2f128_pd::<0x20>(x, y)),
            zip!(odds[0], odds[1], |x, y| avx._mm256_permute2f128_pd::<0x20>(x, y)),
            zip!(evens[0], evens[1], |x, y| avx._mm256_permute2f128_pd::<0x31>(x, y)),
            zip!(odds[0], odds[1], |x, y| avx._mm256_permute2f128_pd::<0x31>(x, y)),
        ]
    }

    #[inline(always)]
    fn quarters(self, [a, b, c, d]: [Lanes<Self>; 4]) -> [Lanes<Self>; 4] {
        [pair(a, c, 0), pair(a, c, 1), pair(b, d, 0), pair(b, d, 1)]
    }

    #[inline(always)]
    fn blocks(self, [a, b, c, d]: [Lanes<Self>; 4]) -> [Lanes<Self>; 4] {
        [pair(a, b, 0), pair(c, d, 0), pair(a, b, 1), pair(c, d, 1)]
    }
}

impl Isa for V4 {
    type Vectors = [f64x8; 2];

    #[inline(always)]
    fn transpose(self, [a, b, c, d]: [Lanes<Self>; 4]) -> [Lanes<Self>; 4] {
        const NEIGHBOURS: [[i64; 8]; 2] = [[0, 8, 2, 10, 4, 12, 6, 14], [1, 9, 3, 11, 5, 13, 7, 15]];
        const PAIRS: [[i64; 8]; 2] = [[0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]];
        let ([a, b], [c, d]) = (shuffled(a, b, NEIGHBOURS), shuffled(c, d, NEIGHBOURS));
        let ([a, c], [b, d]) = (shuffled(a, c, PAIRS), shuffled(b, d, PAIRS));
        [a, b, c, d]
    }

    #[inline(always)]
    fn quarters(self, [a, b, c, d]: [Lanes<Self>; 4]) -> [Lanes<Self>; 4] {
        let [first, second] = shuffled(pair(a, c, 0), pair(b, d, 0), HALVES);
        let [third, fourth] = shuffled(pair(a, c, 1), pair(b, d, 1), HALVES);
        [first, second, third, fourth]
    }

    #[inline(always)]
    fn blocks(self, [a, b, c, d]: [Lanes<Self>; 4]) -> [Lanes<Self>; 4] {
        let ([a, b], [c, d]) = (shuffled(a, b, HALVES), shuffled(c, d, HALVES));
        [pair(a, c, 0), pair(b, d, 0), pair(a, c, 1), pair(b, d, 1)]
    }

    #[inline(always)]
    fn gather(self, values: &[f64], places: &[u32]) -> Lanes<Self> {
        prefetch(&places[..Self::WIDTH]);
        let (avx, [first, second]) = (self.avx512f, cast(places.as_chunks::<16>().0[0]));
        let [low, high] = cast(self.load(values, places[0] as usize & (values.len() - Self::WIDTH)).1);
        let first = avx._mm512_permutex2var_pd(low, avx._mm512_cvtepu32_epi64(first), high);
        Lanes(self, cast([first, avx._mm512_permutex2var_pd(low, avx._mm512_cvtepu32_epi64(second), high)]))
    }
}

const HALVES: [[i64; 8]; 2] = [[0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]];

/// One vector of each, by its number.
#[inline(always)]
fn pair<V: Copy, S: Isa<Vectors = [V; 2]>>(x: Lanes<S>, y: Lanes<S>, number: usize) -> Lanes<S> {
    Lanes(x.0, [x.1[number], y.1[number]])
}

/// Two choices from the 16 doubles of each vector of `x` and that of `y`.
#[inline(always)]
fn shuffled(x: Lanes<V4>, y: Lanes<V4>, [first, second]: [[i64; 8]; 2]) -> [Lanes<V4>; 2] {
    let avx = x.0.avx512f;
    [
        zip!(x, y, |x, y| avx._mm512_permutex2var_pd(x, cast(first), y)),
        zip!(x, y, |x, y| avx._mm512_permutex2var_pd(x, cast(second), y)),
    ]
}
