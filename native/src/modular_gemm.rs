//! An integer matrix times residues, as one floating-point GEMM on digits of both.

use crate::dot;
use crate::interruption::checkpoint;
use crate::limb;
use crate::modulus::Modulus;

/// A matrix of residues, split so that its products with digits of other residues are exact.
pub struct SplitMatrix {
    q: Modulus,
    rows: usize,
    columns: usize,
    /// One `rows × columns` matrix for each digit, lowest first.
    digits: Vec<f64>,
    digit_bits: u32,
    input_digits: u32,
}

impl SplitMatrix {
    /// Takes the split with the fewest digit products.
    ///
    /// An input digit of `b` bits is at most 2^(b-1) + 1 ≤ 2^b in magnitude, so every partial sum
    /// of a row is an integer of at most 2^b times the row's 1-norm: exact if that is within 2^53.
    pub fn new(q: Modulus, reduced: &[f64], columns: usize) -> Self {
        let largest = reduced.iter().fold(1.0, |largest: f64, weight| largest.max(weight.abs()));
        let split = |count: u32| {
            let digit_bits = ((largest as u64).ilog2() + 2).div_ceil(count);
            let mut digits = vec![0.0; reduced.len() * count as usize];
            split_digits(q, reduced, digit_bits, &mut digits);
            let norms = digits.chunks(columns).map(|row| row.iter().map(|digit| digit.abs()).sum());
            let spare_bits = 53u32.saturating_sub(norms.fold(1.0, f64::max).log2().floor() as u32 + 1);
            let input_digits = (spare_bits > 0).then(|| q.bits().div_ceil(spare_bits))?;
            Some(Self { q, rows: reduced.len() / columns, columns, digits, digit_bits, input_digits })
        };
        let cost = |matrix: &Self| matrix.digits.len() * matrix.input_digits as usize;
        (1..=3).filter_map(split).min_by_key(cost).expect("three digits leave room for 2^35 columns")
    }

    /// `outputs += self · inputs`, where each input and output is a row of the same width, a multiple of 16.
    pub fn apply(&self, inputs: &[&[f64]], outputs: &mut [&mut [f64]], scratch: &mut Vec<f64>) {
        checkpoint();
        let (q, width) = (self.q, inputs[0].len());
        let input_bits = q.bits().div_ceil(self.input_digits);
        let (height, stride) = (self.digits.len() / self.columns, width * self.input_digits as usize);
        scratch.resize((self.columns + height) * stride, 0.0);
        let (split, products) = scratch.split_at_mut(self.columns * stride);
        for (input, row) in inputs.iter().zip(split.chunks_exact_mut(stride)) {
            split_digits(q, input, input_bits, row);
        }
        multiply(&self.digits, split, products, self.columns);

        let place = |bits: usize| q.pow(2.0, bits as u64);
        let places = |digit| {
            (0..self.input_digits).map(move |i| place(digit * self.digit_bits as usize + (i * input_bits) as usize))
        };
        for (digit, block) in products.chunks_exact_mut(self.rows * stride).enumerate() {
            let places: Vec<_> = places(digit).collect();
            for (output, row) in outputs.iter_mut().zip(block.chunks_exact_mut(stride)) {
                limb::reduce(q, row);
                let terms = places.iter().zip(row.chunks_exact(width)).map(|(&place, run)| (place, [run]));
                dot::add_terms(q, [output], 0, &Vec::from_iter(terms));
            }
        }
    }
}

/// Balanced digits in base 2^bits, one run of `values.len()` for each; the last takes the rest.
pub fn split_digits(q: Modulus, values: &[f64], bits: u32, digits: &mut [f64]) {
    let (base, step) = ((1u64 << bits) as f64, ((1u64 << bits) as f64).recip());
    let (lower, rest) = digits.split_at_mut(digits.len() - values.len());
    rest.copy_from_slice(values);
    for digit in lower.chunks_exact_mut(values.len()) {
        limb::update(q, digit, [rest], move |_, [x]| x - (x * step).round_ties_even() * base);
        limb::update(q, rest, [digit], move |x, [digit]| (x - digit) * step);
    }
}

/// `product = left · right`, all row-major, with `inner` as the shared dimension.
fn multiply(left: &[f64], right: &[f64], product: &mut [f64], inner: usize) {
    let (rows, columns) = (left.len() / inner, right.len() / inner);
    assert_eq!(product.len(), rows * columns);
    let (inner_stride, stride) = (inner as isize, columns as isize);
    // SAFETY: the dimensions come from the slices' lengths, and `product` is borrowed mutably.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(
            rows, columns, inner,
            product.as_mut_ptr(), 1, stride, false,
            left.as_ptr(), 1, inner_stride,
            right.as_ptr(), 1, stride,
            0.0, 1.0, false, false, false, gemm::Parallelism::None,
        );
    };
}
