//! The residues of a polynomial modulo one prime, and the element-wise passes over them.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use crate::modulus::Modulus;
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
    /// A tile is finished in the first cache and written out once. A rotation keeps aligned runs together,
    /// so each tile of its result comes from a single tile.
    pub fn by_tiles<const N: usize>(
        degree: usize,
        sources: Option<&[u32]>,
        fill: impl Fn(usize, [&mut [f64]; N]),
    ) -> [Self; N] {
        let length = TILE.min(degree);
        let mut results = [(); N].map(|()| Vec::with_capacity(degree / 8));
        for start in (0..degree).step_by(length) {
            let order = sources.map(|sources| &sources[start..start + length]);
            let mut tiles = [[CacheLine::zeroed(); TILE / 8]; N];
            let residues = tiles.each_mut().map(|tile| bytemuck::cast_slice_mut(&mut tile[..length / 8]));
            fill(order.map_or(start, |order| order[0] as usize / length * length), residues);
            for (result, tile) in results.iter_mut().zip(&tiles) {
                let values: &[f64; TILE] = bytemuck::cast_slice(tile).try_into().expect("a tile's length");
                let gather = |line: &[u32; 8]| CacheLine(line.map(|i| values[i as usize % TILE]));
                match order {
                    Some(order) => result.extend(order.as_chunks().0.iter().map(gather)),
                    None => result.extend_from_slice(&tile[..length / 8]),
                }
            }
        }
        results.map(|lines| Self(Arc::new(lines)))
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
        target[i] = update(target[i], std::array::from_fn(|input| inputs[input][i]));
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

/// `target += Σ factor · values`, where the values may be residues of any prime.
pub fn add_multiples<'a>(q: Modulus, target: &mut [f64], terms: impl Iterator<Item = (f64, &'a [f64])>) {
    let terms: Vec<_> = terms.collect();
    for batch in terms.chunks(q.lazy_terms()) {
        // Four terms a pass load and store the target a quarter as often.
        let (fours, rest) = batch.as_chunks();
        for &[(a, w), (b, x), (c, y), (d, z)] in fours {
            update(q, target, [w, x, y, z], move |sum, [w, x, y, z]| {
                sum + (q.mul(w, a) + q.mul(x, b)) + (q.mul(y, c) + q.mul(z, d))
            });
        }
        for &(factor, values) in rest {
            update(q, target, [values], move |sum, [x]| sum + q.mul(x, factor));
        }
        reduce(q, target);
    }
}

pub type PairTerm<'a, T> = (&'a [f64], [&'a [T]; 2]);

/// `sums[k] += Σ shared · pair[k]`, reading from `start` on: the inner loop of products and of key switching.
pub fn add_pair_products<T: Copy + Into<f64>>(q: Modulus, sums: [&mut [f64]; 2], start: usize, terms: &[PairTerm<T>]) {
    let [first, second] = sums;
    for batch in terms.chunks(q.lazy_terms()) {
        // Keys come from memory, which serves several streams at once faster than one after another.
        let (threes, rest) = batch.as_chunks::<3>();
        for three in threes {
            vectorized!(q.arch, { add_pairs(q, first, second, start, three) });
        }
        for &term in rest {
            vectorized!(q.arch, { add_pairs(q, first, second, start, &[term]) });
        }
        reduce(q, first);
        reduce(q, second);
    }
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
    terms: &[PairTerm<T>; N],
) {
    let length = first.len();
    let (second, mut runs) = (&mut second[..length], *terms);
    for (shared, [x, y]) in &mut runs {
        (*shared, *x, *y) = (&shared[start..][..length], &x[start..][..length], &y[start..][..length]);
    }
    for i in 0..length {
        let mut sums = (first[i], second[i]);
        for (shared, [x, y]) in runs {
            sums = (sums.0 + q.mul(shared[i], x[i].into()), sums.1 + q.mul(shared[i], y[i].into()));
        }
        (first[i], second[i]) = sums;
    }
}
