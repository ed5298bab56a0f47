//! Passes over polynomials in the coefficient domain, for the algorithms that reduce a product to GEMMs.

use rayon::prelude::*;

use crate::limb;
use crate::modulus::Modulus;
use crate::ntt::reverse_bits;
use crate::vectorized;

/// `target += factor · values`. The values may be integers up to 2^50·q, as a truncated GEMM leaves them.
pub fn add_multiple(q: Modulus, target: &mut [f64], factor: f64, values: &[f64]) {
    if factor == 1.0 {
        limb::update(q, target, [values], move |sum, [x]| q.reduce(sum + q.reduce(x)));
    } else {
        limb::update(q, target, [values], move |sum, [x]| q.reduce(sum + q.mul(q.reduce(x), factor)));
    }
}

/// `target(X) = source(X^exponent)`, for an odd exponent.
pub fn substitute(target: &mut [f64], source: &[f64], exponent: usize) {
    let degree = source.len();
    for (power, &value) in (0..).step_by(exponent).zip(source) {
        let sign = u64::from(power & degree != 0) << 63;
        target[power & (degree - 1)] = f64::from_bits(value.to_bits() ^ sign);
    }
}

/// Takes residues from some primes to others, as `Σ weight[i]·y[i] + last_weight·round(Σ fraction[i]·y[i])`
/// with `y[i] = factor[i]·x[i]`. Modulus switching and the centred lift are both of this form.
pub struct Conversion {
    /// A factor and a fraction for each prime.
    pub sources: Vec<(Modulus, f64, f64)>,
    /// A weight for each source, and the last one.
    pub targets: Vec<(Modulus, Vec<f64>)>,
}

impl Conversion {
    pub fn apply(&self, targets: &mut [&mut [f64]], sources: &[&[f64]], scratch: &mut Vec<f64>) {
        let width = sources[0].len();
        scratch.clear();
        scratch.resize((sources.len() + 1) * width, 0.0);
        let (terms, rounded) = scratch.split_at_mut(sources.len() * width);
        for ((term, source), &(q, factor, fraction)) in terms.chunks_mut(width).zip(sources).zip(&self.sources) {
            limb::update(q, term, [source], move |_, [x]| q.mul_reduced(x, factor));
            limb::update(q, rounded, [term], move |sum, [y]| y.mul_add(fraction, sum));
        }
        limb::update(self.sources[0].0, rounded, [], |sum, []| sum.round_ties_even());
        for (target, (q, weights)) in targets.iter_mut().zip(&self.targets) {
            target.fill(0.0);
            let terms = weights.iter().zip(scratch.chunks(width)).filter(|(weight, _)| **weight != 0.0);
            terms.for_each(|(&weight, term)| add_multiple(*q, target, weight, term));
        }
    }
}

/// The Tweak of the ciphertext transpose: a negacyclic transform of N rows of polynomials, whose root is X itself.
///
/// Row `i` becomes `Σ_j X^(j·g) · row[j]`, where `g = 2·reverse_bits(i) + 1`. The inverse gives N times the rows.
pub fn tweak(q: Modulus, rows: &mut [&mut [f64]], inverse: bool) {
    tweak_block(q, rows, rows.len(), 1, inverse);
}

/// Blocks are numbered as in the NTT, and split depth first so that most passes stay in the cache.
fn tweak_block(q: Modulus, rows: &mut [&mut [f64]], degree: usize, block: usize, inverse: bool) {
    if rows.len() == 1 {
        return;
    }
    let (low, high) = rows.split_at_mut(rows.len() / 2);
    let shift = reverse_bits(block, degree);
    if !inverse {
        butterflies(low, high, degree, |x, y, spare| split(q, x, y, shift, spare));
    }
    rayon::join(
        || tweak_block(q, low, degree, 2 * block, inverse),
        || tweak_block(q, high, degree, 2 * block + 1, inverse),
    );
    if inverse {
        butterflies(low, high, degree, |x, y, spare| merge(q, x, y, shift, spare));
    }
}

fn butterflies(
    low: &mut [&mut [f64]],
    high: &mut [&mut [f64]],
    degree: usize,
    butterfly: impl Fn(&mut [f64], &mut [f64], &mut [f64]) + Sync,
) {
    low.par_iter_mut().zip(high).with_min_len(64).for_each_init(
        || vec![0.0; degree],
        |spare, (x, y)| x.chunks_mut(degree).zip(y.chunks_mut(degree)).for_each(|(x, y)| butterfly(x, y, spare)),
    );
}

/// `(x, y)` becomes `x ± X^shift · y`.
fn split(q: Modulus, x: &mut [f64], y: &mut [f64], shift: usize, spare: &mut [f64]) {
    spare.copy_from_slice(y);
    let (kept, wrapped) = spare.split_at(spare.len() - shift);
    let ((x_low, x_high), (y_low, y_high)) = (x.split_at_mut(shift), y.split_at_mut(shift));
    vectorized!(q.arch, { sum_and_difference(q, x_low, y_low, wrapped, [-1.0, 1.0]) });
    vectorized!(q.arch, { sum_and_difference(q, x_high, y_high, kept, [1.0, 1.0]) });
}

/// `(x, y)` becomes `(x + y, X^-shift · (x - y))`.
fn merge(q: Modulus, x: &mut [f64], y: &mut [f64], shift: usize, spare: &mut [f64]) {
    spare.copy_from_slice(y);
    let (kept, wrapped) = y.split_at_mut(y.len() - shift);
    let ((x_low, x_high), (y_low, y_high)) = (x.split_at_mut(shift), spare.split_at(shift));
    vectorized!(q.arch, { sum_and_difference(q, x_low, wrapped, y_low, [1.0, -1.0]) });
    vectorized!(q.arch, { sum_and_difference(q, x_high, kept, y_high, [1.0, 1.0]) });
}

#[inline(always)]
fn sum_and_difference(q: Modulus, x: &mut [f64], difference: &mut [f64], y: &[f64], [before, after]: [f64; 2]) {
    for ((x, difference), y) in x.iter_mut().zip(difference).zip(y) {
        (*x, *difference) = (q.reduce(*x + before * y), q.reduce(after * (*x - before * y)));
    }
}
