//! The `hemm_torch._native` module. Each method is one threaded call without the GIL.

mod bfv;
mod bootstrapping;
mod implicit;
mod prime;
mod residues;
mod transform;

use std::sync::OnceLock;

use numpy::{Complex64, PyArray1, PyArray2, PyArrayMethods, PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray1};
use pulp::Arch;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use rayon::prelude::*;

use self::transform::{Arm, Group, Keys};
use crate::encoding::{Coefficients, Encoder};
use crate::interruption::interruptible;
use crate::{bytes, chebyshev, combine, encryption, evaluate, plaintext, products, ring, switch_key, threads};

// Limbs are freed and allocated at a great rate; the system allocator would fault them in anew.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pyclass(frozen)]
struct Ciphertext(encryption::Ciphertext);

#[pymethods]
impl Ciphertext {
    #[getter]
    fn limbs(&self) -> usize {
        self.0.limbs()
    }
}

#[pyclass(frozen)]
struct Plaintext(plaintext::Plaintext);

#[pyclass(frozen)]
struct SecretKey(encryption::SecretKey);

#[pyclass(frozen)]
struct PublicKey(encryption::PublicKey);

#[pyclass(frozen)]
struct SwitchKey(switch_key::SwitchKey);

#[pymethods]
impl SwitchKey {
    #[getter]
    fn limbs(&self) -> usize {
        self.0.limbs
    }
}

type Handle = Py<Ciphertext>;

fn get(x: &Handle) -> &encryption::Ciphertext {
    &x.get().0
}

fn require(condition: bool, message: &'static str) -> PyResult<()> {
    if condition { Ok(()) } else { Err(PyValueError::new_err(message)) }
}

/// Reduction would turn any other value into zeros or garbage without a sign.
fn require_finite(values: &[f64]) -> PyResult<()> {
    require(values.iter().fold(true, |finite, value| finite & value.is_finite()), "values must be finite")
}

/// The number of limbs that all operands of one sum share.
fn common_limbs(mut counts: impl Iterator<Item = usize>) -> PyResult<usize> {
    let first = counts.next().ok_or_else(|| PyValueError::new_err("a sum needs a term"))?;
    require(counts.all(|count| count == first), "the operands are at different levels")?;
    Ok(first)
}

/// Runs `work` on as many threads as `threads()` says.
fn run<T: Send>(py: Python, threads: &Py<PyAny>, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    run_on(py, threads.call0(py)?.extract(py)?, work)
}

/// Runs `work` without the GIL. Python's signal handlers still run, and an exception from one stops the work.
pub fn run_on<T: Send>(py: Python, threads: usize, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    let pool = threads::pool(threads);
    // It cannot attach while Python shuts down.
    let poll = || Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()));
    py.detach(|| interruptible(&pool, work, poll))
}

#[pyclass(frozen)]
struct Ring {
    ring: ring::Ring,
    /// By the logarithm of the slots' period.
    encoders: Vec<OnceLock<Encoder>>,
    threads: Py<PyAny>,
}

impl Ring {
    fn encoder(&self, period: usize) -> &Encoder {
        self.encoders[period.ilog2() as usize].get_or_init(|| Encoder::new(2 * period))
    }

    fn map<T: Sync, U: Send>(
        &self,
        py: Python,
        items: &[T],
        work: impl Fn(&T) -> PyResult<U> + Sync + Send,
    ) -> PyResult<Vec<U>> {
        // Waking a thread takes as long as adding two small ciphertexts.
        if items.is_empty() { Ok(Vec::new()) } else { run(py, &self.threads, || items.par_iter().map(work).collect())? }
    }

    fn ciphertexts(
        &self,
        py: Python,
        work: impl FnOnce() -> Vec<encryption::Ciphertext> + Send,
    ) -> PyResult<Vec<Ciphertext>> {
        Ok(run(py, &self.threads, work)?.into_iter().map(Ciphertext).collect())
    }

    fn map_encoded<U: Send>(
        &self,
        py: Python,
        (slots, scale, limbs): (PyReadonlyArray2<f64>, f64, usize),
        work: impl Fn(&Coefficients) -> U + Sync + Send,
    ) -> PyResult<Vec<U>> {
        self.check_limbs(limbs)?;
        require(slots.as_array().ncols() == self.ring.degree / 2, "a row must fill the slots")?;
        let rows: Vec<_> = slots.as_slice()?.chunks_exact(self.ring.degree / 2).collect();
        self.map(py, &rows, |row| require_finite(row).map(|()| work(&self.encoder(row.len()).encode(row, scale))))
    }

    fn check_limbs(&self, limbs: usize) -> PyResult<()> {
        require((1..=self.ring.chain_length).contains(&limbs), "the chain does not have that many primes")
    }

    fn read(&self, py: Python, basis: &[usize], items: &[PyBackedBytes]) -> PyResult<Vec<encryption::Ciphertext>> {
        self.map(py, items, |item| bytes::read(&self.ring, basis, item).map_err(PyValueError::new_err))
    }
}

#[pymethods]
impl Ring {
    /// `gadget` has the fields of [`ring::Gadget`], in order.
    #[new]
    #[pyo3(signature = (degree, chain, special, threads, gadget = None, vectorize = true))]
    fn new(
        py: Python,
        degree: usize,
        chain: Vec<u64>,
        special: Vec<u64>,
        threads: Py<PyAny>,
        gadget: Option<(Vec<usize>, Vec<usize>, bool)>,
        vectorize: bool,
    ) -> PyResult<Self> {
        let arch = if vectorize { Arch::new() } else { Arch::Scalar };
        let mut ring = run(py, &threads, || ring::Ring::new(degree, &chain, &special, arch))?;
        if let Some((digit_ends, special_counts, narrow_keys)) = gadget {
            ring = ring.and_then(|ring| ring.with_gadget(ring::Gadget { digit_ends, special_counts, narrow_keys }));
        }
        let ring = ring.map_err(PyValueError::new_err)?;
        Ok(Self { ring, encoders: (0..degree.ilog2()).map(|_| OnceLock::new()).collect(), threads })
    }

    fn secret_key(&self, py: Python) -> PyResult<SecretKey> {
        run(py, &self.threads, || SecretKey(encryption::SecretKey::generate(&self.ring)))
    }

    /// Adopts another library's secret, given in the NTT domain with a row for each prime.
    fn import_secret_key(&self, residues: PyReadonlyArray2<i64>) -> PyResult<SecretKey> {
        let residues = residues.as_array();
        require(residues.dim() == (self.ring.primes.len(), self.ring.degree), "a secret has a row for each prime")?;
        let limbs = residues.rows().into_iter().zip(&self.ring.primes).map(|(row, prime)| {
            crate::limb::Limb::from_slice(&row.iter().map(|&residue| prime.q.center(residue)).collect::<Vec<_>>())
        });
        Ok(SecretKey(encryption::SecretKey(limbs.collect())))
    }

    fn public_key(&self, py: Python, secret: &SecretKey) -> PyResult<PublicKey> {
        run(py, &self.threads, || PublicKey(encryption::PublicKey::generate(&self.ring, &secret.0)))
    }

    /// A key for each `(step, limbs)`. No step means relinearization.
    fn switch_keys(
        &self,
        py: Python,
        secret: &SecretKey,
        wanted: Vec<(Option<usize>, usize)>,
    ) -> PyResult<Vec<SwitchKey>> {
        self.map(py, &wanted, |&(step, limbs)| {
            self.check_limbs(limbs)?;
            Ok(SwitchKey(match step {
                Some(step) => switch_key::SwitchKey::rotation(&self.ring, &secret.0, step, limbs),
                None => switch_key::SwitchKey::relinearization(&self.ring, &secret.0, limbs),
            }))
        })
    }

    fn encode(&self, py: Python, slots: PyReadonlyArray2<f64>, scale: f64, limbs: usize) -> PyResult<Vec<Plaintext>> {
        let encode = |m: &_| Plaintext(plaintext::Plaintext::new(&self.ring, m, &Vec::from_iter(0..limbs)));
        self.map_encoded(py, (slots, scale, limbs), encode)
    }

    /// Each row is one period of the slots, in which a value fills `run` slots. Only products take such a plaintext.
    fn encode_periods(
        &self,
        py: Python,
        rows: PyReadonlyArray2<Complex64>,
        run: usize,
        scale: f64,
        limbs: usize,
        extended: bool,
    ) -> PyResult<Vec<Plaintext>> {
        self.check_limbs(limbs)?;
        let width = rows.as_array().ncols();
        let period = width.saturating_mul(run);
        require(period.is_power_of_two() && (8..self.ring.degree).contains(&period), "the period does not fit")?;
        let basis = if extended { self.ring.extended(limbs) } else { Vec::from_iter(0..limbs) };
        self.map(py, &Vec::from_iter(rows.as_slice()?.chunks_exact(width)), |row| {
            require(row.iter().all(|value| value.is_finite()), "values must be finite")?;
            Ok(Plaintext(plaintext::Plaintext::new(&self.ring, &self.encoder(period).encode(row, scale), &basis)))
        })
    }

    fn imaginary_unit(&self, limbs: usize) -> PyResult<Plaintext> {
        self.check_limbs(limbs)?;
        Ok(Plaintext(plaintext::Plaintext::imaginary_unit(&self.ring, limbs)))
    }

    fn encrypt(
        &self,
        py: Python,
        key: &SecretKey,
        slots: PyReadonlyArray2<f64>,
        scale: f64,
        limbs: usize,
    ) -> PyResult<Vec<Ciphertext>> {
        self.map_encoded(py, (slots, scale, limbs), |m| Ciphertext(key.0.encrypt(&self.ring, m, limbs)))
    }

    fn encrypt_public(
        &self,
        py: Python,
        key: &PublicKey,
        slots: PyReadonlyArray2<f64>,
        scale: f64,
        limbs: usize,
    ) -> PyResult<Vec<Ciphertext>> {
        self.map_encoded(py, (slots, scale, limbs), |m| Ciphertext(key.0.encrypt(&self.ring, m, limbs)))
    }

    fn decrypt<'py>(
        &self,
        py: Python<'py>,
        key: &SecretKey,
        xs: Vec<Handle>,
        scale: f64,
    ) -> PyResult<Bound<'py, PyArray2<f64>>> {
        let slots = self.ring.degree / 2;
        let mut values = vec![0.0; xs.len() * slots];
        run(py, &self.threads, || {
            let rows = values.par_chunks_exact_mut(slots).zip(&xs);
            rows.for_each(|(row, x)| self.encoder(slots).decode(&key.0.decrypt(&self.ring, get(x)), scale, row));
        })?;
        PyArray1::from_vec(py, values).reshape([xs.len(), slots])
    }

    fn add(&self, py: Python, pairs: Vec<(Handle, Handle)>) -> PyResult<Vec<Ciphertext>> {
        self.map(py, &pairs, |(x, y)| {
            common_limbs([get(x).limbs(), get(y).limbs()].into_iter())?;
            Ok(Ciphertext(evaluate::add(&self.ring, get(x), get(y))))
        })
    }

    fn add_plain(&self, py: Python, pairs: Vec<(Handle, Py<Plaintext>)>) -> PyResult<Vec<Ciphertext>> {
        self.map(py, &pairs, |(x, plain)| {
            let plain = &plain.get().0.0;
            common_limbs([get(x).limbs(), plain.len()].into_iter())?;
            require(plain[0].len() == self.ring.degree, "a plaintext of a subring cannot be added")?;
            Ok(Ciphertext(evaluate::add_plain(&self.ring, get(x), plain)))
        })
    }

    fn add_scalar(&self, py: Python, pairs: Vec<(Handle, f64)>) -> PyResult<Vec<Ciphertext>> {
        self.map(py, &pairs, |(x, scalar)| {
            require_finite(&[*scalar])?;
            Ok(Ciphertext(evaluate::add_scalar(&self.ring, get(x), *scalar)))
        })
    }

    fn truncate(&self, xs: Vec<Handle>, limbs: usize) -> PyResult<Vec<Ciphertext>> {
        require(limbs > 0 && xs.iter().all(|x| get(x).limbs() >= limbs), "a ciphertext has too few primes")?;
        Ok(xs.iter().map(|x| Ciphertext(evaluate::truncate(get(x).clone(), limbs))).collect())
    }

    fn rescale(&self, py: Python, xs: Vec<Handle>) -> PyResult<Vec<Ciphertext>> {
        self.map(py, &xs, |x| {
            require(get(x).limbs() > 1, "no prime is left to rescale by")?;
            Ok(Ciphertext(evaluate::rescale(&self.ring, get(x).clone())))
        })
    }

    fn combine(
        &self,
        py: Python,
        starts: PyReadonlyArray1<usize>,
        columns: PyReadonlyArray1<usize>,
        values: PyReadonlyArray1<f64>,
        xs: Vec<Handle>,
    ) -> PyResult<Vec<Ciphertext>> {
        let weights =
            combine::Weights { starts: starts.as_slice()?, columns: columns.as_slice()?, values: values.as_slice()? };
        let xs: Vec<_> = xs.iter().map(get).collect();
        common_limbs(xs.iter().map(|x| x.limbs()))?;
        require_finite(weights.values)?;
        require(weights.columns.iter().all(|&column| column < xs.len()), "a weight has no ciphertext")?;
        self.ciphertexts(py, || combine::combine(&self.ring, &weights, &xs))
    }

    fn multiply_plain(&self, py: Python, sums: Vec<Vec<(Handle, Py<Plaintext>)>>) -> PyResult<Vec<Ciphertext>> {
        let sums =
            Vec::from_iter(sums.iter().map(|own| Vec::from_iter(own.iter().map(|(x, y)| (get(x), &y.get().0.0)))));
        for terms in &sums {
            common_limbs(terms.iter().flat_map(|(x, plain)| [x.limbs(), plain.len()]))?;
        }
        self.ciphertexts(py, || products::with_plaintexts(&self.ring, &sums))
    }

    fn multiply(&self, py: Python, sums: Vec<Vec<(Handle, Handle)>>, key: &SwitchKey) -> PyResult<Vec<Ciphertext>> {
        let sums = Vec::from_iter(sums.iter().map(|own| Vec::from_iter(own.iter().map(|(x, y)| (get(x), get(y))))));
        for terms in &sums {
            let limbs = common_limbs(terms.iter().flat_map(|(x, y)| [x.limbs(), y.limbs()]))?;
            require(limbs > 1, "no prime is left to rescale by")?;
            require(key.0.limbs >= limbs, "the relinearization key was made for a lower level")?;
        }
        self.ciphertexts(py, || evaluate::multiply(&self.ring, &sums, &key.0))
    }

    fn rotate(&self, py: Python, jobs: Vec<(Handle, Vec<Py<SwitchKey>>)>) -> PyResult<Vec<Vec<Ciphertext>>> {
        self.map(py, &jobs, |(x, keys)| {
            let keys: Vec<_> = keys.iter().map(|key| &key.get().0).collect();
            require(keys.iter().all(|key| key.limbs >= get(x).limbs()), "a rotation key was made for a lower level")?;
            Ok(evaluate::rotate(&self.ring, get(x), &keys).into_iter().map(Ciphertext).collect())
        })
    }

    fn rotate_sum(&self, py: Python, sums: Vec<Vec<(Handle, Py<SwitchKey>)>>) -> PyResult<Vec<Ciphertext>> {
        self.map(py, &sums, |terms| {
            let terms: Vec<_> = terms.iter().map(|(x, key)| (get(x), &key.get().0)).collect();
            let limbs = common_limbs(terms.iter().map(|(x, _)| x.limbs()))?;
            require(terms.iter().all(|(_, key)| key.limbs >= limbs), "a rotation key was made for a lower level")?;
            Ok(Ciphertext(evaluate::rotate_sum(&self.ring, &terms)))
        })
    }

    fn transform(
        &self,
        py: Python,
        x: Handle,
        babies: Keys,
        unmoved: Group,
        arms: Vec<Arm>,
        folds: Vec<Keys>,
    ) -> PyResult<Ciphertext> {
        transform::transform(self, py, get(&x), &babies, &unmoved, &arms, &folds)
    }

    fn write_ciphertexts(&self, py: Python, xs: Vec<Handle>) -> PyResult<Vec<Vec<u8>>> {
        self.map(py, &xs, |x| Ok(bytes::write(&self.ring, &Vec::from_iter(0..get(x).limbs()), get(x))))
    }

    fn read_ciphertexts(&self, py: Python, items: Vec<PyBackedBytes>, limbs: usize) -> PyResult<Vec<Ciphertext>> {
        self.check_limbs(limbs)?;
        Ok(self.read(py, &Vec::from_iter(0..limbs), &items)?.into_iter().map(Ciphertext).collect())
    }

    /// A signed byte for each coefficient.
    fn write_secret_key(&self, key: &SecretKey) -> Vec<u8> {
        let (prime, mut coefficients) = (&self.ring.primes[0], zeroize::Zeroizing::new(key.0.0[0].to_vec()));
        prime.ntt.inverse(&mut coefficients, 1.0);
        coefficients.iter().map(|&coefficient| prime.q.reduce(coefficient) as i8 as u8).collect()
    }

    fn read_secret_key(&self, py: Python, item: &[u8]) -> PyResult<SecretKey> {
        let ternary = item.iter().all(|&byte| (-1..=1).contains(&(byte as i8)));
        require(ternary && item.len() == self.ring.degree, "a secret has a ternary coefficient for each degree")?;
        let coefficients = zeroize::Zeroizing::new(item.iter().map(|&byte| f64::from(byte as i8)).collect::<Vec<_>>());
        run(py, &self.threads, || SecretKey(encryption::SecretKey::from_coefficients(&self.ring, &coefficients)))
    }

    fn write_public_key(&self, key: &PublicKey) -> Vec<u8> {
        bytes::write(&self.ring, &self.ring.all(), &key.0.0)
    }

    fn read_public_key(&self, py: Python, item: PyBackedBytes) -> PyResult<PublicKey> {
        let mut read = self.read(py, &self.ring.all(), &[item])?;
        Ok(PublicKey(encryption::PublicKey(read.remove(0))))
    }

    fn write_switch_key(&self, py: Python, key: &SwitchKey) -> PyResult<Vec<Vec<u8>>> {
        let basis = self.ring.key_basis(key.0.limbs);
        run(py, &self.threads, || key.0.digits().map(|digit| bytes::write(&self.ring, &basis, &digit)).collect())
    }

    fn read_switch_key(
        &self,
        py: Python,
        digits: Vec<PyBackedBytes>,
        step: Option<usize>,
        limbs: usize,
    ) -> PyResult<SwitchKey> {
        self.check_limbs(limbs)?;
        require(digits.len() == self.ring.digits(limbs).len(), "a key has the wrong number of digits")?;
        let digits = self.read(py, &self.ring.key_basis(limbs), &digits)?;
        Ok(SwitchKey(switch_key::SwitchKey::from_digits(&self.ring, limbs, digits, step)))
    }
}

/// Evaluates a Chebyshev series in place.
#[pyfunction]
fn evaluate_series(
    mut values: PyReadwriteArray1<f64>,
    coefficients: Vec<f64>,
    centre: f64,
    radius: f64,
    threads: Py<PyAny>,
) -> PyResult<()> {
    require(!coefficients.is_empty(), "a series needs a coefficient")?;
    let py = values.py();
    let parts = values.as_slice_mut()?.par_chunks_mut(1 << 12);
    run(py, &threads, || parts.for_each(|part| chebyshev::evaluate(part, &coefficients, centre, radius)))
}

#[pyfunction]
fn is_prime(number: u64) -> bool {
    primal_check::miller_rabin(number)
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::additive::python::{p256, ristretto255};

    #[pymodule_export]
    use super::{bfv::Bfv, bootstrapping::Bootstrapping, implicit::implicit_diagonals};

    #[pymodule_export]
    use super::residues::{export_ciphertext, export_switch_key, import_ciphertext};

    #[pymodule_export]
    use super::{
        Ciphertext, Plaintext, PublicKey, Ring, SecretKey, SwitchKey, evaluate_series, is_prime, prime::Prime,
    };
}
