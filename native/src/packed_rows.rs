//! A few encrypted rows times plain weights, as products of polynomials whose results are then packed together.
//!
//! An input polynomial holds a *chunk* of features from each row of a *group*, in reverse. A weight polynomial holds
//! that chunk of each output of a *block*. Summed over the chunks, their product has the outputs at the multiples of
//! the chunk's length, and partial sums between them. Automorphisms cancel those, which makes room for the outputs of
//! other products (Chen, Dai, Kim and Song, 2021).

use rayon::prelude::*;

use crate::limb::{self, Limb};
use crate::modular_gemm::split_digits;
use crate::modulus::Modulus;
use crate::ntt::{Ntt, reverse_bits};
use crate::pair_products::add_pair_products;

/// The `b` and the `a` of a ciphertext.
pub type Pair<T> = [T; 2];

pub struct Sizes {
    pub degree: usize,
    pub features: usize,
    pub chunk: usize,
    pub block: usize,
    /// A power of two.
    pub groups: usize,
    /// The products that one result holds: a power of two, and no more than `chunk`.
    pub fan: usize,
}

/// Keys in the NTT domain. Those at position `i` switch from the secret's image under X^(1 + N/2^i), one for each digit.
pub struct PackingKeys<'a> {
    pub digits: Vec<Vec<Pair<&'a [f64]>>>,
    pub digit_bits: u32,
    /// The low bits that no digit covers.
    pub dropped_bits: u32,
}

/// What joins two ciphertexts, the second of which moves up by a shift.
struct Level {
    monomial: Limb,
    /// The automorphism that negates X^shift, as a permutation of the NTT domain.
    sources: Vec<u32>,
}

pub struct Product<'a> {
    q: Modulus,
    ntt: &'a Ntt,
    sizes: Sizes,
    keys: PackingKeys<'a>,
    /// A row of `features` for each output.
    weights: &'a [i32],
    /// By group and chunk, in the NTT domain.
    inputs: Vec<Pair<Limb>>,
    /// From the level that joins two products to the one that joins two halves of a result.
    levels: Vec<Level>,
}

impl<'a> Product<'a> {
    /// Takes the inputs as coefficients, by group and chunk.
    pub fn new(
        q: Modulus,
        ntt: &'a Ntt,
        sizes: Sizes,
        keys: PackingKeys<'a>,
        weights: &'a [i32],
        inputs: &[Pair<&[f64]>],
    ) -> Self {
        let degree = sizes.degree;
        let monomial = |power: usize, factor: f64| {
            let mut limb = Limb::zeros(degree);
            limb[power % degree] = if power % (2 * degree) < degree { factor } else { -factor };
            ntt.forward(&mut limb);
            limb
        };
        // This brings the outputs to the multiples of the chunk, and undoes in advance the doubling of each level.
        let alignment = monomial(2 * degree + 1 - sizes.chunk, q.invert(sizes.fan as f64));
        let aligned = |part: &[f64]| {
            let mut limb = Limb::from_slice(part);
            ntt.forward(&mut limb);
            limb::update(q, &mut limb, [&alignment], move |x, [y]| q.mul_reduced(x, y));
            limb
        };
        let inputs = inputs.par_iter().map(|pair| pair.map(aligned)).collect();
        let level = |shift: usize| {
            let image = |i| (2 * reverse_bits(i, degree) + 1) * (1 + degree / shift) % (2 * degree);
            let sources = (0..degree).map(|i| reverse_bits(image(i) / 2, degree) as u32).collect();
            Level { monomial: monomial(shift, 1.0), sources }
        };
        let levels = (1..=sizes.fan.ilog2()).map(|bits| level(sizes.chunk >> bits)).collect();
        Self { q, ntt, sizes, keys, weights, inputs, levels }
    }

    /// How many products there are. They are numbered by block, and within it by group.
    pub fn count(&self) -> usize {
        (self.weights.len() / self.sizes.features).div_ceil(self.sizes.block) * self.sizes.groups
    }

    /// The coefficients of one result. Its product `i` lies `reverse_bits(i) · chunk / fan` past the multiples of the chunk.
    pub fn result(&self, number: usize) -> Pair<Limb> {
        let mut pair = self.packed(number * self.sizes.fan, self.sizes.fan, None);
        pair.iter_mut().for_each(|part| self.ntt.inverse(part, 1.0));
        pair
    }

    /// Packs `count` products from `first` on. Those of one block share its `encoded` weights.
    fn packed(&self, first: usize, count: usize, encoded: Option<&[Limb]>) -> Pair<Limb> {
        let groups = self.sizes.groups;
        let own = (encoded.is_none() && count <= groups).then(|| self.encoded(first / groups));
        let encoded = encoded.or(own.as_deref());
        if count == 1 {
            return self.product(first % groups, encoded.expect("one product is of one block"));
        }
        let half = count / 2;
        if first + half >= self.count() {
            let mut pair = self.packed(first, half, encoded);
            pair.iter_mut().for_each(|part| limb::scale(self.q, part, 2.0));
            return pair;
        }
        let (low, high) =
            rayon::join(|| self.packed(first, half, encoded), || self.packed(first + half, half, encoded));
        self.joined(low, high, count.ilog2() as usize)
    }

    /// The weight polynomials of a block. Transforming them again takes about as long as reading them from memory.
    fn encoded(&self, block: usize) -> Vec<Limb> {
        let Sizes { degree, features, chunk, block: outputs, .. } = self.sizes;
        let encode = |start: usize| {
            let mut limb = Limb::zeros(degree);
            let rows = self.weights[block * outputs * features..].chunks(features).take(outputs);
            for (places, row) in limb.chunks_mut(chunk).zip(rows) {
                places.iter_mut().zip(&row[start..]).for_each(|(place, &weight)| *place = weight.into());
            }
            self.ntt.forward(&mut limb);
            limb
        };
        (0..features).step_by(chunk).map(encode).collect()
    }

    fn product(&self, group: usize, encoded: &[Limb]) -> Pair<Limb> {
        let inputs = &self.inputs[group * encoded.len()..];
        let terms: Vec<_> = encoded.iter().zip(inputs).map(|(w, [b, a])| (&w[..], [&b[..], &a[..]])).collect();
        let [mut b, mut a] = [(); 2].map(|()| Limb::zeros(self.sizes.degree));
        add_pair_products(self.q, [&mut b, &mut a], &terms);
        [b, a]
    }

    /// `(low + X^shift·high) + τ(low - X^shift·high)`: twice `low` at the even multiples of the shift, and twice `high`
    /// at the odd ones.
    fn joined(&self, mut low: Pair<Limb>, mut high: Pair<Limb>, depth: usize) -> Pair<Limb> {
        let (q, Level { monomial, sources }) = (self.q, &self.levels[depth - 1]);
        for (sum, difference) in low.iter_mut().zip(&mut high) {
            limb::update(q, difference, [sum, monomial], move |y, [x, shift]| q.reduce(x - q.mul(y, shift)));
            limb::update(q, sum, [difference], move |x, [difference]| q.reduce(2.0 * x - difference));
        }
        let ([mut b, mut a], [image_b, mut image_a]) = (low, high.map(|part| part.permuted(sources)));
        limb::add(q, &mut b, &image_b);

        let keys = &self.keys.digits[self.sizes.chunk.ilog2() as usize - depth];
        let unit = 0.5f64.powi(self.keys.dropped_bits as i32);
        self.ntt.inverse(&mut image_a, 1.0);
        limb::update(q, &mut image_a, [], move |x, []| (x * unit).round_ties_even());
        let mut digits = Limb::zeros(keys.len() * self.sizes.degree);
        split_digits(q, &image_a, self.keys.digit_bits, &mut digits);
        digits.chunks_mut(self.sizes.degree).for_each(|digit| self.ntt.forward(digit));
        let terms: Vec<_> = digits.chunks(self.sizes.degree).zip(keys.iter().copied()).collect();
        add_pair_products(q, [&mut b, &mut a], &terms);
        [b, a]
    }
}
