use super::*;
use crate::modular_gemm::SplitMatrix;

const ROWS: usize = 3;
const WIDTH: usize = 16;

fn check(q: Modulus, weights: &[f64], inputs: &[f64], scratch: &mut Vec<f64>) {
    let (columns, start) = (weights.len() / ROWS, reduced_limit(q));
    let inputs: Vec<_> = inputs.chunks(WIDTH).collect();
    let mut outputs = [start; ROWS * WIDTH];
    SplitMatrix::new(q, weights, columns).apply(&inputs, &mut Vec::from_iter(outputs.chunks_mut(WIDTH)), scratch);
    let expected = (0..ROWS * WIDTH).map(|cell| {
        let terms = weights[cell / WIDTH * columns..].iter().zip(&inputs);
        residue(q, start) + terms.map(|(&weight, input)| product(q, weight, input[cell % WIDTH])).sum::<u128>()
    });
    assert_reduced_to(q, &outputs, expected);
}

#[test]
fn products_are_exact_for_weights_of_every_size() {
    let (mut draws, mut scratch) = (Draws::new(), Vec::new());
    for q in moduli(16) {
        for bits in 0..q.bits() {
            let limit = ((1u64 << bits) as f64).min(reduced_limit(q));
            for weights in draws.hard_cases(limit, ROWS * 17) {
                for inputs in draws.hard_cases(reduced_limit(q), 17 * WIDTH) {
                    check(q, &weights, &inputs, &mut scratch);
                }
            }
        }
    }
}

/// An odd number whose balanced digits in base 2^bits are all about as large as digits get.
fn with_largest_digits(q: Modulus, bits: u32) -> f64 {
    let digit = (1u64 << (bits - 1)) - 1;
    let places = std::iter::successors(Some(digit), |number| number.checked_mul(1 << bits).map(|x| x + digit));
    places.take_while(|&number| number <= q.prime / 2).last().unwrap_or(1) as f64
}

#[test]
fn long_rows_of_the_largest_digits_are_exact() {
    let mut scratch = Vec::new();
    for q in moduli(16).into_iter().filter(|q| q.bits() == 50) {
        for columns in [255, 1024] {
            for weight_bits in [9, 13, 17, 25, 50] {
                for input_bits in [10, 13, 17, 25, 50] {
                    let weights = vec![with_largest_digits(q, weight_bits); ROWS * columns];
                    check(q, &weights, &vec![with_largest_digits(q, input_bits); columns * WIDTH], &mut scratch);
                }
            }
        }
    }
}

#[test]
fn a_zero_matrix_adds_nothing() {
    for q in moduli(16) {
        check(q, &[0.0; ROWS * 4], &[reduced_limit(q); 4 * WIDTH], &mut Vec::new());
    }
}
