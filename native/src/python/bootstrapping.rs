//! The steps of bootstrapping that `Ring` lacks.

use numpy::{PyArray1, PyArray2, PyArrayMethods, PyReadonlyArray2};
use pyo3::prelude::*;

use super::{Ciphertext, Ring, SecretKey, SwitchKey, require, require_finite, run};
use crate::{basis, evaluate, module, raising};

#[pyclass(frozen)]
pub struct Bootstrapping {
    ring: Py<Ring>,
    entry: Py<Ring>,
}

#[pymethods]
impl Bootstrapping {
    /// `entry` has the first prime of `ring`'s chain, and its first special one.
    #[new]
    fn new(ring: Py<Ring>, entry: Py<Ring>) -> PyResult<Self> {
        let (wide, narrow) = (&ring.get().ring, &entry.get().ring);
        let wanted = [0, wide.chain_length].map(|index| wide.primes[index].q.prime);
        let fits = narrow.degree == wide.degree && narrow.primes.iter().map(|prime| prime.q.prime).eq(wanted);
        require(fits && wide.degree >= raising::SPARSE_WEIGHT, "the entry ring does not fit the ring")?;
        Ok(Self { ring, entry })
    }

    fn raising_keys(&self, py: Python, secret: &SecretKey) -> PyResult<(SwitchKey, SwitchKey)> {
        let (ring, entry) = (self.ring.get(), self.entry.get());
        let (inward, outward) = run(py, &ring.threads, || raising::keys(&ring.ring, &entry.ring, &secret.0))?;
        Ok((SwitchKey(inward), SwitchKey(outward)))
    }

    fn raise_modulus(
        &self,
        py: Python,
        x: &Ciphertext,
        inward: &SwitchKey,
        outward: &SwitchKey,
        limbs: usize,
        divisor: u32,
    ) -> PyResult<Ciphertext> {
        let (ring, entry, keys) = (self.ring.get(), self.entry.get(), (&inward.0, &outward.0));
        ring.check_limbs(limbs)?;
        require(x.0.limbs() == 1, "only a ciphertext of one prime can be raised")?;
        require(keys.0.limbs == 1 && keys.1.limbs == ring.ring.chain_length, "these are not the raising keys")?;
        let raise = || Ciphertext(raising::raise(&ring.ring, &entry.ring, &x.0, keys, limbs, divisor.into()));
        run(py, &ring.threads, raise)
    }

    fn module_keys(&self, py: Python, secret: &SecretKey, degree: usize, rank: usize) -> PyResult<Vec<SwitchKey>> {
        let (ring, entry) = (self.ring.get(), &self.entry.get().ring);
        let fits = degree.is_power_of_two() && rank.is_power_of_two() && rank <= degree && degree <= entry.degree;
        require(fits, "the module does not fit the ring")?;
        let keys = run(py, &ring.threads, || module::keys(entry, &secret.0.on_entry(&ring.ring), degree, rank))?;
        Ok(keys.into_iter().map(SwitchKey).collect())
    }

    fn switch_ring(&self, py: Python, x: &Ciphertext, key: &SwitchKey) -> PyResult<Ciphertext> {
        let entry = self.entry.get();
        require(x.0.limbs() == 1, "only a ciphertext of one prime can switch rings")?;
        run(py, &entry.threads, || Ciphertext(evaluate::switch(&entry.ring, &x.0, &key.0)))
    }

    /// The centred coefficients of `b` and of `a`.
    fn coefficients<'py>(&self, py: Python<'py>, x: &Ciphertext) -> PyResult<Bound<'py, PyArray2<f64>>> {
        let ring = self.ring.get();
        let [b, a] = run(py, &ring.threads, || x.0.parts.clone().map(|part| basis::coefficients(&ring.ring, part)))?;
        PyArray1::from_vec(py, [&b[..], &a[..]].concat()).reshape([2, ring.ring.degree])
    }

    /// `parts` has the coefficients of `b`, and then those of an `a` for each key.
    fn pack(&self, py: Python, parts: PyReadonlyArray2<f64>, keys: Vec<Py<SwitchKey>>) -> PyResult<Ciphertext> {
        let (entry, degree) = (self.entry.get(), self.entry.get().ring.degree);
        require(
            !keys.is_empty() && parts.as_array().dim() == (1 + keys.len(), degree),
            "the parts do not fit the keys",
        )?;
        require_finite(parts.as_slice()?)?;
        let (b, rest) = parts.as_slice()?.split_at(degree);
        let terms = Vec::from_iter(rest.chunks_exact(degree).zip(keys.iter().map(|key| &key.get().0)));
        run(py, &entry.threads, || Ciphertext(module::pack(&entry.ring, b, &terms)))
    }
}
