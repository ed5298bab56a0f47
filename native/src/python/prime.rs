//! Arithmetic modulo one prime on NumPy arrays, a *row* (the last axis) at a time. Sources broadcast to the target.

use numpy::ndarray::{ArrayViewD, ArrayViewMutD};
use numpy::{PyReadonlyArray2, PyReadonlyArrayDyn, PyReadwriteArrayDyn};
use pulp::Arch;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rayon::prelude::*;

use super::{require, run};
use crate::coefficients::{self, Conversion};
use crate::modulus::{Modulus, PRIME_LIMIT};
use crate::ntt::Ntt;
use crate::packed_rows::{PackingKeys, Product, Sizes};
use crate::sampling::{self, PublicSeed};
use crate::{bytes, limb, modular_gemm};

type Source<'py> = PyReadonlyArrayDyn<'py, f64>;
type Target<'py> = PyReadwriteArrayDyn<'py, f64>;

const FEW_RESIDUES: usize = 1 << 14;

fn misfit() -> PyErr {
    PyValueError::new_err("the arrays must have contiguous rows and shapes that fit each other")
}

fn rows<'a>(source: &'a ArrayViewD<f64>, shape: &[usize]) -> PyResult<Vec<&'a [f64]>> {
    let lanes = source.broadcast(shape).ok_or_else(misfit)?;
    let width = *shape.last().ok_or_else(misfit)?;
    // SAFETY: each row is a contiguous part of `source`, which is borrowed for 'a; only the broadcast view is local.
    let row = |row: &[f64]| unsafe { std::slice::from_raw_parts(row.as_ptr(), width) };
    lanes.rows().into_iter().map(|lane| lane.to_slice().map(row).ok_or_else(misfit)).collect()
}

fn pairs<'a>([b, a]: &'a [ArrayViewD<f64>; 2], shape: &[usize]) -> PyResult<Vec<[&'a [f64]; 2]>> {
    Ok(rows(b, shape)?.into_iter().zip(rows(a, shape)?).map(Into::into).collect())
}

fn rows_mut<'a>(target: &'a mut ArrayViewMutD<f64>) -> PyResult<Vec<&'a mut [f64]>> {
    target.rows_mut().into_iter().map(|lane| lane.into_slice().ok_or_else(misfit)).collect()
}

/// Of all but the last axis, and then `last`.
fn with_last(target: &Target, last: &[usize]) -> Vec<usize> {
    let array = target.as_array();
    [&array.shape()[..array.ndim().saturating_sub(1)], last].concat()
}

fn width(target: &Target) -> usize {
    target.as_array().shape().last().copied().unwrap_or(0)
}

#[pyclass(frozen)]
pub struct Prime {
    q: Modulus,
    ntt: Ntt,
    degree: usize,
    threads: Py<PyAny>,
}

impl Prime {
    /// Maps the items, which have about `size` residues to read in all. A few take less time than waking a thread.
    fn map<T: Send, U: Send>(
        &self,
        py: Python,
        size: usize,
        items: Vec<T>,
        work: impl Fn(usize, T) -> U + Sync + Send,
    ) -> PyResult<Vec<U>> {
        if size <= FEW_RESIDUES {
            return Ok(items.into_iter().enumerate().map(|(i, item)| work(i, item)).collect());
        }
        run(py, &self.threads, || items.into_par_iter().enumerate().map(|(i, item)| work(i, item)).collect())
    }

    /// Each row reads that many `terms` of its own length.
    fn each_row(
        &self,
        target: &mut Target,
        terms: usize,
        work: impl Fn(usize, &mut [f64]) + Sync + Send,
    ) -> PyResult<()> {
        let (py, mut array) = (target.py(), target.as_array_mut());
        self.map(py, terms * array.len(), rows_mut(&mut array)?, work).map(drop)
    }

    /// The shape of a target whose rows must be polynomials.
    fn polynomials(&self, target: &Target) -> PyResult<Vec<usize>> {
        require(width(target) == self.degree, "a row must be a polynomial")?;
        Ok(with_last(target, &[self.degree]))
    }

    fn packed_size(&self, width: usize) -> PyResult<usize> {
        require(width > 0 && width.is_multiple_of(8), "a row must fill whole bytes")?;
        Ok(width / 8 * self.q.bits() as usize)
    }
}

#[pymethods]
impl Prime {
    #[new]
    fn new(degree: usize, prime: u64, threads: Py<PyAny>) -> PyResult<Self> {
        require(degree.is_power_of_two() && (16..=1 << 17).contains(&degree), "the ring degree is not offered")?;
        let usable = prime < PRIME_LIMIT && prime % (2 * degree as u64) == 1 && primal_check::miller_rabin(prime);
        require(usable, "the modulus is not a prime below 2^50 that suits the ring")?;
        let q = Modulus::new(prime, Arch::new());
        Ok(Self { q, ntt: Ntt::new(q, degree), degree, threads })
    }

    /// `target = Σ factor · values`, on top of the target's own residues if it is `kept`.
    fn combine(&self, mut target: Target, terms: Vec<(i64, Source)>, kept: bool) -> PyResult<()> {
        let shape = with_last(&target, &[width(&target)]);
        let views: Vec<_> = terms.iter().map(|(factor, values)| (self.q.center(*factor), values.as_array())).collect();
        let terms: Vec<_> = views.iter().map(|(factor, x)| Ok((*factor, rows(x, &shape)?))).collect::<PyResult<_>>()?;
        self.each_row(&mut target, terms.len(), |i, row| {
            if !kept {
                row.fill(0.0);
            }
            terms.iter().for_each(|(factor, values)| coefficients::add_multiple(self.q, row, *factor, values[i]));
        })
    }

    /// Each row of the target is the balanced digits of a row of `values`, one run after another.
    fn split(&self, mut target: Target, values: Source, bits: u32) -> PyResult<()> {
        let values = values.as_array();
        let run = *values.shape().last().ok_or_else(misfit)?;
        require(width(&target).is_multiple_of(run) && (1..53).contains(&bits), "the digits do not fit")?;
        let values = rows(&values, &with_last(&target, &[run]))?;
        self.each_row(&mut target, 1, |i, row| modular_gemm::split_digits(self.q, values[i], bits, row))
    }

    /// The NTT of integers up to 2^51, or the inverse NTT of residues.
    fn transform(&self, mut target: Target, source: Source, inverse: bool) -> PyResult<()> {
        let source = source.as_array();
        let source = rows(&source, &self.polynomials(&target)?)?;
        self.each_row(&mut target, 1, |i, row| {
            row.copy_from_slice(source[i]);
            if inverse { self.ntt.inverse(row, 1.0) } else { self.ntt.forward(row) }
        })
    }

    /// The coefficients of `Σ x·y` over the last axis but one, from factors in the NTT domain.
    fn convolve(&self, mut target: Target, x: Source, y: Source) -> PyResult<()> {
        self.polynomials(&target)?;
        let (q, x, y) = (self.q, x.as_array(), y.as_array());
        let terms = *x.shape().iter().nth_back(1).ok_or_else(misfit)?;
        let shape = with_last(&target, &[terms, self.degree]);
        let (x, y) = (rows(&x, &shape)?, rows(&y, &shape)?);
        self.each_row(&mut target, terms, |i, row| {
            row.fill(0.0);
            for term in i * terms..(i + 1) * terms {
                limb::update(q, row, [x[term], y[term]], move |sum, [x, y]| q.reduce(sum + q.mul(x, y)));
            }
            self.ntt.inverse(row, 1.0);
        })
    }

    /// Substitutes X^exponent for X, with one exponent for each index of the first axis.
    fn substitute(&self, mut target: Target, source: Source, exponents: Vec<usize>) -> PyResult<()> {
        let (source, shape) = (source.as_array(), self.polynomials(&target)?);
        require(exponents.len() == shape[0] && exponents.iter().all(|g| g % 2 == 1), "each needs an odd exponent")?;
        let source = rows(&source, &shape)?;
        let each = source.len() / exponents.len().max(1);
        self.each_row(&mut target, 1, |i, row| coefficients::substitute(row, source[i], exponents[i / each]))
    }

    fn tweak(&self, py: Python, mut target: Target, inverse: bool) -> PyResult<()> {
        let fits = with_last(&target, &[]) == [self.degree] && width(&target).is_multiple_of(self.degree);
        require(fits, "a tweak takes N rows of whole polynomials")?;
        let mut array = target.as_array_mut();
        let mut rows = rows_mut(&mut array)?;
        run(py, &self.threads, || coefficients::tweak(self.q, &mut rows, inverse))
    }

    /// See [`Product`]. The target is `(results, 2, N)`, the inputs `(groups, chunks, N)`, the weights
    /// `(outputs, features)` and the keys `(log N, digits, N)`.
    fn multiply_packed_rows(
        &self,
        mut target: Target,
        inputs: [Source; 2],
        weights: PyReadonlyArray2<i32>,
        keys: [Source; 2],
        sizes: [usize; 3],
        bits: [u32; 2],
    ) -> PyResult<()> {
        let ([chunk, block, fan], [digit_bits, dropped_bits]) = (sizes, bits);
        let (py, degree, (outputs, features)) = (target.py(), self.degree, weights.as_array().dim());
        let (inputs, keys) = (inputs.each_ref().map(|x| x.as_array()), keys.each_ref().map(|x| x.as_array()));
        let (&[groups, _, _], &[_, digits, _]) = (inputs[0].shape(), keys[0].shape()) else { return Err(misfit()) };
        let nested = [chunk, fan, groups].iter().all(|x| x.is_power_of_two()) && fan <= chunk;
        let filled = outputs * features * digits > 0 && (1..=degree / chunk.max(1)).contains(&block);
        require(nested && filled && (1..53).contains(&digit_bits), "the sizes do not fit the ring")?;
        let results = (outputs.div_ceil(block) * groups).div_ceil(fan);
        require(target.as_array().shape() == [results, 2, degree], "the target must hold each result")?;

        let inputs = pairs(&inputs, &[groups, features.div_ceil(chunk), degree])?;
        let digits = pairs(&keys, &[degree.ilog2() as usize, digits, degree])?.chunks(digits).map(Vec::from).collect();
        let (sizes, keys) =
            (Sizes { degree, features, chunk, block, groups, fan }, PackingKeys { digits, digit_bits, dropped_bits });
        let (weights, mut array) = (weights.as_slice()?, target.as_array_mut());
        let mut rows = rows_mut(&mut array)?;
        run(py, &self.threads, || {
            let product = Product::new(self.q, &self.ntt, sizes, keys, weights, &inputs);
            rows.par_chunks_mut(2).enumerate().for_each(|(number, parts)| {
                parts.iter_mut().zip(product.result(number)).for_each(|(row, part)| row.copy_from_slice(&part));
            });
        })
    }

    /// See [`Conversion`]. The first axis of both arrays numbers the primes.
    #[staticmethod]
    fn convert(
        py: Python,
        mut target: Target,
        source: Source,
        sources: Vec<(Py<Prime>, i64, f64)>,
        targets: Vec<(Py<Prime>, Vec<i64>)>,
    ) -> PyResult<()> {
        let (source, mut array) = (source.as_array(), target.as_array_mut());
        let lengths = [array.shape().first(), source.shape().first()];
        let fits = lengths == [Some(&targets.len()), Some(&sources.len())] && array.shape()[1..] == source.shape()[1..];
        require(fits && !source.is_empty(), "each prime needs a limb of the same shape")?;
        let source = rows(&source, source.shape())?;
        let count = source.len() / sources.len();
        let mut jobs: Vec<_> =
            (0..count).map(|i| (Vec::new(), Vec::from_iter(source[i..].iter().step_by(count).copied()))).collect();
        rows_mut(&mut array)?.into_iter().enumerate().for_each(|(i, row)| jobs[i % count].0.push(row));

        let conversion = Conversion {
            sources: sources.iter().map(|(p, factor, part)| (p.get().q, p.get().q.center(*factor), *part)).collect(),
            targets: (targets.iter().map(|(p, weights)| (p.get().q, weights)))
                .map(|(q, weights)| (q, weights.iter().map(|&weight| q.center(weight)).collect()))
                .collect(),
        };
        let (first, size) = (sources[0].0.get(), source.len() * source[0].len());
        first.map(py, size, jobs, |_, (mut to, from)| conversion.apply(&mut to, &from, &mut Vec::new())).map(drop)
    }

    /// Uniform residues from a published seed, each row on a stream of its own from `first_stream` on.
    fn expand(&self, mut target: Target, seed: [u8; 32], first_stream: usize) -> PyResult<()> {
        self.polynomials(&target)?;
        let expand = |i| PublicSeed(seed).expand(first_stream + i, self.q, self.degree);
        self.each_row(&mut target, 1, |i, row| row.copy_from_slice(&expand(i)))
    }

    fn sample_ternary(&self, mut target: Target) -> PyResult<()> {
        self.each_row(&mut target, 1, |_, row| row.copy_from_slice(&sampling::ternary(row.len())))
    }

    fn sample_error(&self, mut target: Target) -> PyResult<()> {
        self.each_row(&mut target, 1, |_, row| row.copy_from_slice(&sampling::error(row.len())))
    }

    #[staticmethod]
    fn fresh_seed() -> [u8; 32] {
        PublicSeed::fresh().0
    }

    fn pack(&self, py: Python, source: Source) -> PyResult<Vec<u8>> {
        let source = source.as_array();
        let size = self.packed_size(*source.shape().last().ok_or_else(misfit)?)?;
        let rows = rows(&source, source.shape())?;
        let pack = |_, row: &[f64]| {
            let mut packed = Vec::with_capacity(size);
            bytes::pack(self.q, row, &mut packed);
            packed
        };
        Ok(self.map(py, source.len(), rows, pack)?.concat())
    }

    fn unpack(&self, py: Python, mut target: Target, packed: &[u8]) -> PyResult<()> {
        let size = self.packed_size(width(&target))?;
        let mut array = target.as_array_mut();
        let rows = rows_mut(&mut array)?;
        require(packed.len() == rows.len() * size, "the bytes do not have the length of the residues")?;
        let unpack = |i: usize, row: &mut [f64]| {
            bytes::unpack(self.q, &packed[i * size..][..size], row.len()).map(|limb| row.copy_from_slice(&limb))
        };
        self.map(py, 8 * packed.len() / self.q.bits() as usize, rows, unpack)?
            .into_iter()
            .collect::<Result<(), _>>()
            .map_err(PyValueError::new_err)
    }
}
