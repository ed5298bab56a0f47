//! A plaintext integer matrix times a list of ciphertexts, straight on their residues.

use rayon::prelude::*;

use crate::encryption::Ciphertext;
use crate::limb::Limb;
use crate::modular_gemm::SplitMatrix;
use crate::modulus::Modulus;
use crate::products;
use crate::ring::Ring;

/// Residues of each ciphertext that one GEMM handles.
const WIDTH: usize = 128;

/// Compressed rows: row `i` holds entries `starts[i]..starts[i + 1]`. Weights are integers.
pub struct Weights<'a> {
    pub starts: &'a [usize],
    pub columns: &'a [usize],
    pub values: &'a [f64],
}

impl Weights<'_> {
    fn rows(&self) -> usize {
        self.starts.len() - 1
    }

    fn entries(&self, row: usize) -> std::ops::Range<usize> {
        self.starts[row]..self.starts[row + 1]
    }

    /// A GEMM pays for splitting its inputs, and for the zeros that it multiplies.
    fn suits_gemm(&self, inputs: usize) -> bool {
        self.rows() >= 8 && inputs >= 16 && 2 * self.values.len() >= self.rows() * inputs
    }
}

pub fn combine(ring: &Ring, weights: &Weights, inputs: &[&Ciphertext]) -> Vec<Ciphertext> {
    if weights.suits_gemm(inputs.len()) {
        return by_gemms(ring, weights, inputs);
    }
    let terms = |row| match weights.entries(row) {
        entries if entries.is_empty() => vec![(inputs[0], 0.0)],
        entries => Vec::from_iter(entries.map(|i| (inputs[weights.columns[i]], weights.values[i]))),
    };
    products::with_integers(ring, &Vec::from_iter((0..weights.rows()).map(terms)))
}

fn by_gemms(ring: &Ring, weights: &Weights, inputs: &[&Ciphertext]) -> Vec<Ciphertext> {
    let combine_prime = |index: usize| {
        let matrix = densify(ring.primes[index].q, weights, inputs.len());
        [0, 1].map(|part| {
            let inputs: Vec<_> = inputs.iter().map(|x| x.limb(index)[part]).collect();
            let mut outputs: Vec<_> = (0..weights.rows()).into_par_iter().map(|_| Limb::zeros(ring.degree)).collect();
            apply_by_runs(&matrix, &inputs, &mut outputs);
            outputs
        })
    };
    let by_prime: Vec<_> = (0..inputs[0].limbs()).into_par_iter().map(combine_prime).collect();
    let gather = |row: usize| [0, 1].map(|part| by_prime.iter().map(|parts| parts[part][row].clone()).collect());
    (0..weights.rows()).map(gather).map(Ciphertext::new).collect()
}

fn densify(q: Modulus, weights: &Weights, columns: usize) -> SplitMatrix {
    let mut dense = vec![0.0; weights.rows() * columns];
    for (row, cells) in dense.chunks_exact_mut(columns).enumerate() {
        for i in weights.entries(row) {
            cells[weights.columns[i]] = q.reduce(cells[weights.columns[i]] + q.reduce_wide(weights.values[i]));
        }
    }
    SplitMatrix::new(q, &dense, columns)
}

/// Applies the matrix in parallel to each run of residues of all inputs and outputs.
fn apply_by_runs(matrix: &SplitMatrix, inputs: &[&[f64]], outputs: &mut [Limb]) {
    let degree = inputs[0].len();
    let width = WIDTH.min(degree);
    let mut tiles: Vec<Vec<&mut [f64]>> = (0..degree / width).map(|_| Vec::new()).collect();
    for output in outputs {
        tiles.iter_mut().zip(output.chunks_exact_mut(width)).for_each(|(tile, run)| tile.push(run));
    }
    tiles.par_iter_mut().enumerate().for_each_init(Vec::new, |scratch, (i, tile)| {
        let inputs: Vec<_> = inputs.iter().map(|input| &input[i * width..][..width]).collect();
        matrix.apply(&inputs, tile, scratch);
    });
}
