//! Encoded constants, and their products with ciphertexts.

use bytemuck::Zeroable;
use rayon::prelude::*;

use crate::encoding::Coefficients;
use crate::limb::{Builder, TILE, Tile};
use crate::modulus::Modulus;
use crate::pair_products::{PairTerm, add_pair_products, batches};
use crate::ring::{Poly, Ring};
use crate::vectorized;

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

/// Sums products with plaintexts modulo one prime, a tile at a time.
pub struct Products {
    q: Modulus,
    degree: usize,
    /// For plaintexts of a subring.
    expanded: Vec<Tile>,
}

impl Products {
    pub fn new(q: Modulus, degree: usize) -> Self {
        Self { q, degree, expanded: Vec::new() }
    }

    /// Appends the tile at `start` of `Σ plaintext · pair`. A plaintext is a whole limb, and a pair starts at the tile.
    pub fn append(&mut self, results: &mut [Builder; 2], start: usize, terms: &[PairTerm]) {
        let mut sums = [Tile::zeroed(); 2];
        let [first, second] = sums.each_mut().map(|tile| &mut tile.0[..TILE.min(self.degree)]);
        for batch in batches(terms) {
            let short = Vec::from_iter(batch.iter().map(|term| term.0).filter(|values| values.len() < self.degree));
            self.expanded.resize_with(self.expanded.len().max(short.len()), Tile::zeroed);
            for (tile, values) in self.expanded.iter_mut().zip(short) {
                let run = self.degree / values.len();
                vectorized!(self.q.arch, { repeat(&mut tile.0[..first.len()], &values[start / run..], run) });
            }
            let mut expanded = self.expanded.iter().map(|tile| &tile.0[..]);
            let batch = Vec::from_iter(batch.iter().map(|&(values, pair)| {
                let whole = values.len() == self.degree;
                (if whole { &values[start..] } else { expanded.next().expect("it was expanded") }, pair)
            }));
            add_pair_products(self.q, [first, second], &batch);
        }
        results[0].extend(first);
        results[1].extend(second);
    }
}

/// Fills a run of the target with each value. A run is a power of two, and from eight on takes whole vectors.
#[inline(always)]
fn repeat(target: &mut [f64], values: &[f64], run: usize) {
    if run < 8 {
        return target.chunks_mut(run).zip(values).for_each(|(part, &value)| part.fill(value));
    }
    let shift = (run / 8).ilog2();
    for (number, line) in target.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        *line = [values[number >> shift]; 8];
        // Keeps the compiler from vectorizing across lines, which takes gathers and scatters.
        std::hint::black_box(());
    }
}
