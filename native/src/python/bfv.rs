//! The operations in which BFV differs from the CKKS of `Ring`.

use std::sync::OnceLock;

use numpy::{PyArray1, PyArray2, PyArrayMethods, PyReadonlyArray2};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rayon::prelude::*;

use super::{Ciphertext, Handle, Plaintext, PublicKey, Ring, SecretKey, SwitchKey, common_limbs, get, require, run};
use crate::bfv::batching::Batching;
use crate::bfv::product::Multiplier;
use crate::bfv::{self, Scaled};
use crate::encoding::Coefficients;
use crate::limb::Limb;
use crate::{evaluate, plaintext};

#[pyclass(frozen)]
pub struct Bfv {
    ring: Py<Ring>,
    batching: Batching,
    /// A client never needs it.
    multiplier: OnceLock<Multiplier>,
}

impl Bfv {
    /// Gives `work` the coefficients of each row, which is the first row of slots of a plaintext.
    fn map_encoded<U: Send>(
        &self,
        py: Python,
        (slots, limbs): (PyReadonlyArray2<i64>, usize),
        work: impl Fn(Limb) -> U + Sync + Send,
    ) -> PyResult<Vec<U>> {
        let (ring, capacity) = (self.ring.get(), self.batching.t.0 / 2);
        ring.check_limbs(limbs)?;
        require(slots.as_array().ncols() == ring.ring.degree / 2, "a row must fill the slots")?;
        ring.map(py, &Vec::from_iter(slots.as_slice()?.chunks_exact(ring.ring.degree / 2)), |row| {
            require(row.iter().all(|slot| slot.unsigned_abs() <= capacity), "values must be centred residues")?;
            Ok(work(self.batching.encode(row)))
        })
    }
}

#[pymethods]
impl Bfv {
    #[new]
    fn new(ring: Py<Ring>, plain_modulus: u64) -> PyResult<Self> {
        let own = &ring.get().ring;
        require(own.primes.iter().all(|prime| prime.q.prime != plain_modulus), "the ring has the plaintext modulus")?;
        let batching = Batching::new(own.degree, plain_modulus).map_err(PyValueError::new_err)?;
        Ok(Self { ring, batching, multiplier: OnceLock::new() })
    }

    fn encode(&self, py: Python, slots: PyReadonlyArray2<i64>, limbs: usize) -> PyResult<Vec<Plaintext>> {
        let ring = &self.ring.get().ring;
        self.map_encoded(py, (slots, limbs), |message| {
            Plaintext(plaintext::Plaintext::new(ring, &Coefficients::new(message), &Vec::from_iter(0..limbs)))
        })
    }

    fn encrypt(
        &self,
        py: Python,
        key: &SecretKey,
        slots: PyReadonlyArray2<i64>,
        limbs: usize,
    ) -> PyResult<Vec<Ciphertext>> {
        let ring = &self.ring.get().ring;
        self.map_encoded(py, (slots, limbs), |message| {
            let scaled = Scaled::new(ring, self.batching.t, message, limbs);
            Ciphertext(key.0.sample(ring, &Vec::from_iter(0..limbs), |index| scaled.coefficients(ring, index)))
        })
    }

    fn encrypt_public(
        &self,
        py: Python,
        key: &PublicKey,
        slots: PyReadonlyArray2<i64>,
        limbs: usize,
    ) -> PyResult<Vec<Ciphertext>> {
        let ring = &self.ring.get().ring;
        self.map_encoded(py, (slots, limbs), |message| {
            let scaled = Scaled::new(ring, self.batching.t, message, limbs).transformed(ring, limbs);
            Ciphertext(evaluate::add_plain(ring, &key.0.encrypt_zero(ring, limbs), &scaled))
        })
    }

    /// Both rows of slots of each ciphertext, end to end.
    fn decrypt<'py>(&self, py: Python<'py>, key: &SecretKey, xs: Vec<Handle>) -> PyResult<Bound<'py, PyArray2<i64>>> {
        let (Ring { ring, threads, .. }, batching) = (self.ring.get(), &self.batching);
        let mut values = vec![0; xs.len() * ring.degree];
        run(py, threads, || {
            let rows = values.par_chunks_exact_mut(ring.degree).zip(&xs);
            rows.for_each(|(row, x)| batching.decode(bfv::decrypt(ring, batching.t, &key.0, get(x)), row));
        })?;
        PyArray1::from_vec(py, values).reshape([xs.len(), ring.degree])
    }

    fn add_plain(&self, py: Python, pairs: Vec<(Handle, Py<Plaintext>)>) -> PyResult<Vec<Ciphertext>> {
        let ring = self.ring.get();
        ring.map(py, &pairs, |(x, plain)| {
            let (ring, plain) = (&ring.ring, &plain.get().0.0);
            let limbs = common_limbs([get(x).limbs(), plain.len()].into_iter())?;
            let scaled = Scaled::from_plaintext(ring, self.batching.t, plain).transformed(ring, limbs);
            Ok(Ciphertext(evaluate::add_plain(ring, get(x), &scaled)))
        })
    }

    /// Brings each ciphertext to its number of limbs.
    fn switch_modulus(&self, py: Python, jobs: Vec<(Handle, usize)>) -> PyResult<Vec<Ciphertext>> {
        let ring = self.ring.get();
        ring.map(py, &jobs, |(x, limbs)| {
            require((1..=get(x).limbs()).contains(limbs), "a ciphertext has too few primes")?;
            Ok(Ciphertext(bfv::switch_modulus(&ring.ring, get(x).clone(), *limbs)))
        })
    }

    /// Each sum of products, relinearized, with `kept` limbs.
    fn multiply(
        &self,
        py: Python,
        sums: Vec<Vec<(Handle, Handle)>>,
        key: &SwitchKey,
        kept: usize,
    ) -> PyResult<Vec<Ciphertext>> {
        let Ring { ring, threads, .. } = self.ring.get();
        let sums = Vec::from_iter(sums.iter().map(|terms| Vec::from_iter(terms.iter().map(|(x, y)| [get(x), get(y)]))));
        require(sums.iter().all(|terms| !terms.is_empty()), "a sum needs a term")?;
        let limbs = common_limbs(sums.iter().flatten().flatten().map(|x| x.limbs()))?;
        require((1..=limbs).contains(&kept), "a ciphertext has too few primes")?;
        require(key.0.limbs >= limbs, "the relinearization key was made for a lower level")?;
        // Made outside the cell, since another call would wait for that while it holds the GIL.
        if self.multiplier.get().is_none() {
            drop(self.multiplier.set(run(py, threads, || Multiplier::new(ring, self.batching.t.0))?));
        }
        let multiplier = self.multiplier.get().expect("it was made");
        run(py, threads, || multiplier.multiply(ring, &sums, &key.0, kept).into_iter().map(Ciphertext).collect())
    }
}
