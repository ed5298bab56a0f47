//! The residues of a polynomial modulo one prime, and the element-wise passes over them.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use pulp::Arch;

use crate::interruption::checkpoint;
use crate::modulus::{DOT_TERMS, Modulus};
use crate::vectorized;

/// Residues that a pass handles at a time, so that its accumulators stay in the first cache.
pub const TILE: usize = 1024;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f64; 8]);

/// Copied on write, so that dropping primes or adding to one part copies no residues.
#[derive(Clone)]
pub struct Limb(Arc<Vec<CacheLine>>);

impl Limb {
    pub fn zeros(degree: usize) -> Self {
        Self(Arc::new(vec![CacheLine::zeroed(); degree / 8]))
    }

    pub fn from_slice(values: &[f64]) -> Self {
        let lines = values.as_chunks().0.iter().map(|&line| CacheLine(line));
        Self(Arc::new(lines.collect()))
    }

    /// `result[i] = self[sources[i]]`
    pub fn permuted(&self, sources: &[u32]) -> Self {
        let values = &self[..];
        let lines = sources.as_chunks::<8>().0.iter();
        Self(Arc::new(lines.map(|line| CacheLine(line.map(|i| values[i as usize]))).collect()))
    }

    /// Limbs whose tiles `fill` adds into, given each tile's start; then permuted by a rotation's `sources`.
    ///
    /// A tile is finished in the first cache and written out once.
    pub fn by_tiles<const N: usize>(
        degree: usize,
        sources: Option<(Arch, &[u32])>,
        mut fill: impl FnMut(usize, [&mut [f64]; N]),
    ) -> [Self; N] {
        let length = TILE.min(degree);
        let mut results = [(); N].map(|()| Builder::new(degree));
        for start in (0..degree).step_by(length) {
            let mut tiles = [Tile::zeroed(); N];
            let origin = sources.map_or(start, |(_, sources)| Tile::origin(sources, start));
            fill(origin, tiles.each_mut().map(|tile| &mut tile.0[..length]));
            for (result, tile) in results.iter_mut().zip(&tiles) {
                match sources {
                    Some((arch, order)) => tile.permute(arch, &order[start..][..length], |_, line| result.0.push(line)),
                    None => result.push(&tile.0[..length]),
                }
            }
        }
        results.map(Builder::finish)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Tile(pub [f64; TILE]);

impl Tile {
    /// A rotation keeps aligned runs together, so the tile of its result at `start` comes from the one that starts here.
    pub fn origin(sources: &[u32], start: usize) -> usize {
        sources[start] as usize / TILE * TILE
    }

    /// Fills this tile from the one at the origin of `order`, which is a tile's part of a rotation's sources.
    pub fn gather(&mut self, arch: Arch, origin: &Self, order: &[u32]) {
        let lines = bytemuck::cast_slice_mut::<_, CacheLine>(&mut self.0);
        origin.permute(arch, order, |number, line| lines[number] = line);
    }

    /// Gives `put` each line of the result with its number.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    fn permute(&self, arch: Arch, order: &[u32], mut put: impl FnMut(usize, CacheLine)) {
        let orders = order.as_chunks::<8>().0.iter().enumerate();
        // A line is an aligned run too, so one instruction permutes it.
        #[cfg(target_arch = "x86_64")]
        if let Arch::V4(simd) = arch {
            let lines = bytemuck::cast_slice::<_, CacheLine>(&self.0);
            return vectorized!(arch, {
                for (number, &order) in orders {
                    let places = simd.avx512f._mm512_cvtepu32_epi64(pulp::cast(order));
                    let line = pulp::cast(lines[order[0] as usize % TILE / 8]);
                    put(number, pulp::cast(simd.avx512f._mm512_permutexvar_pd(places, line)));
                }
            });
        }
        orders.for_each(|(number, order)| put(number, CacheLine(order.map(|i| self.0[i as usize % TILE]))));
    }
}

/// A limb that is written from start to end, and so needs no zeros first.
pub struct Builder(Vec<CacheLine>);

impl Builder {
    pub fn new(degree: usize) -> Self {
        Self(Vec::with_capacity(degree / 8))
    }

    /// Takes a part of a [`Tile`].
    pub fn push(&mut self, values: &[f64]) {
        self.0.extend_from_slice(bytemuck::cast_slice(values));
    }

    pub fn append(&mut self, later: &Self) {
        self.0.extend_from_slice(&later.0);
    }

    pub fn finish(self) -> Limb {
        Limb(Arc::new(self.0))
    }
}

impl Deref for Limb {
    type Target = [f64];

    fn deref(&self) -> &[f64] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for Limb {
    fn deref_mut(&mut self) -> &mut [f64] {
        bytemuck::cast_slice_mut(Arc::make_mut(&mut self.0).as_mut_slice())
    }
}

/// Sets each `target[i]` to `update(target[i], inputs[..][i])`.
#[inline(always)]
pub fn update<const N: usize>(
    q: Modulus,
    target: &mut [f64],
    inputs: [&[f64]; N],
    update: impl Fn(f64, [f64; N]) -> f64,
) {
    vectorized!(q.arch, { update_each(target, inputs, update) })
}

// A function of its own, as only a `&mut` parameter tells the vectorizer that nothing overlaps.
#[inline(always)]
fn update_each<const N: usize>(target: &mut [f64], mut inputs: [&[f64]; N], update: impl Fn(f64, [f64; N]) -> f64) {
    for input in &mut inputs {
        *input = &input[..target.len()];
    }
    for i in 0..target.len() {
        let mut values = [0.0; N];
        for input in 0..N {
            values[input] = inputs[input][i];
        }
        target[i] = update(target[i], values);
    }
}

pub fn reduce(q: Modulus, target: &mut [f64]) {
    update(q, target, [], move |x, []| q.reduce(x));
}

pub fn add(q: Modulus, target: &mut [f64], addend: &[f64]) {
    update(q, target, [addend], move |x, [y]| q.reduce(x + y));
}

pub fn scale(q: Modulus, target: &mut [f64], factor: f64) {
    update(q, target, [], move |x, []| q.mul_reduced(x, factor));
}

/// Runs `body` on even batches of `terms` that each fit one [`Modulus::dot`], as arrays so that its loop unrolls.
macro_rules! in_batches {
    ($terms:expr, |$batch:ident| $body:expr) => {
        in_batches!($terms, $batch, $body, 1 2 3 4 5 6 7)
    };
    ($terms:expr, $batch:ident, $body:expr, $($length:literal)*) => {
        for chunk in $terms.chunks($terms.len().max(1).div_ceil($terms.len().max(1).div_ceil(DOT_TERMS))) {
            match chunk.len() {
                $($length => {
                    let $batch: [_; $length] = std::array::from_fn(|i| chunk[i]);
                    $body
                })*
                _ => unreachable!("a batch fits a dot product"),
            }
        }
    };
}

/// `target += Σ factor · values`, where the values may be reduced residues of any prime.
pub fn add_multiples<'a>(q: Modulus, target: &mut [f64], terms: impl Iterator<Item = (f64, &'a [f64])>) {
    checkpoint();
    let terms: Vec<_> = terms.collect();
    in_batches!(terms, |batch| {
        let factors = batch.map(|(factor, _)| factor);
        update(q, target, batch.map(|(_, values)| values), move |sum, values| q.dot(sum, values, factors));
    });
}

pub type PairTerm<'a, T> = (&'a [f64], [&'a [T]; 2]);

/// `sums[k] += Σ shared · pair[k]`, reading from `start` on: the inner loop of products and of key switching.
pub fn add_pair_products<T: Copy + Into<f64>>(q: Modulus, sums: [&mut [f64]; 2], start: usize, terms: &[PairTerm<T>]) {
    checkpoint();
    let [first, second] = sums;
    in_batches!(terms, |batch| vectorized!(q.arch, { add_pairs(q, first, second, start, batch) }));
}

/// Adds the three coefficients of `Σ (x[0] + x[1]·s)(y[0] + y[1]·s)`, reading from `start` on.
pub fn add_tensor_products(q: Modulus, sums: [&mut [f64]; 3], start: usize, terms: &[[&[f64]; 4]]) {
    let [constant, linear, quadratic] = sums;
    // The middle coefficient takes two products for each term.
    for batch in terms.chunks(q.lazy_terms() / 2) {
        for factors in batch {
            vectorized!(q.arch, { add_tensor(q, constant, linear, quadratic, factors.map(|x| &x[start..])) });
        }
        [&mut *constant, &mut *linear, &mut *quadratic].into_iter().for_each(|sum| reduce(q, sum));
    }
}

#[inline(always)]
fn add_tensor(q: Modulus, constant: &mut [f64], linear: &mut [f64], quadratic: &mut [f64], factors: [&[f64]; 4]) {
    let length = constant.len();
    let (linear, quadratic) = (&mut linear[..length], &mut quadratic[..length]);
    let (a, b, c, d) = (&factors[0][..length], &factors[1][..length], &factors[2][..length], &factors[3][..length]);
    for i in 0..length {
        constant[i] += q.mul(a[i], c[i]);
        linear[i] += q.mul(a[i], d[i]) + q.mul(b[i], c[i]);
        quadratic[i] += q.mul(b[i], d[i]);
    }
}

#[inline(always)]
fn add_pairs<T: Copy + Into<f64>, const N: usize>(
    q: Modulus,
    first: &mut [f64],
    second: &mut [f64],
    start: usize,
    mut terms: [PairTerm<T>; N],
) {
    let length = first.len();
    let second = &mut second[..length];
    for (shared, [x, y]) in &mut terms {
        (*shared, *x, *y) = (&shared[start..][..length], &x[start..][..length], &y[start..][..length]);
    }
    for i in 0..length {
        let (mut shared, mut x, mut y) = ([0.0; N], [0.0; N], [0.0; N]);
        for term in 0..N {
            (shared[term], x[term], y[term]) =
                (terms[term].0[i], terms[term].1[0][i].into(), terms[term].1[1][i].into());
        }
        (first[i], second[i]) = (q.dot(first[i], shared, x), q.dot(second[i], shared, y));
    }
}
