//! The steps of bootstrapping that `Ring` lacks.

use numpy::{Complex64, PyReadonlyArray2};
use pyo3::prelude::*;

use super::{Ciphertext, Handle, Plaintext, Ring, SecretKey, SwitchKey, get, require, run};
use crate::encoding::Encoder;
use crate::{raising, transform};

#[pyclass(frozen)]
pub struct Diagonal(transform::Diagonal);

type Group = Vec<(usize, Py<Diagonal>)>;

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
        divisor: u32,
    ) -> PyResult<Ciphertext> {
        let (ring, entry, keys) = (self.ring.get(), self.entry.get(), (&inward.0, &outward.0));
        require(x.0.limbs() == 1, "only a ciphertext of one prime can be raised")?;
        require(keys.0.limbs == 1 && keys.1.limbs == ring.ring.chain_length, "these are not the raising keys")?;
        run(py, &ring.threads, || Ciphertext(raising::raise(&ring.ring, &entry.ring, &x.0, keys, divisor.into())))
    }

    /// X^(N/2), which multiplies every slot by i without a rescale.
    fn imaginary_unit(&self, limbs: usize) -> PyResult<Plaintext> {
        let ring = self.ring.get();
        ring.check_limbs(limbs)?;
        let mut monomial = vec![0.0; ring.ring.degree];
        monomial[ring.ring.degree / 2] = 1.0;
        Ok(Plaintext((0..limbs).map(|index| ring.ring.transform(index, &monomial)).collect()))
    }

    /// Each row is one period of a diagonal.
    fn encode(
        &self,
        py: Python,
        rows: PyReadonlyArray2<Complex64>,
        scale: f64,
        limbs: usize,
    ) -> PyResult<Vec<Diagonal>> {
        let (ring, period) = (self.ring.get(), rows.as_array().ncols());
        ring.check_limbs(limbs)?;
        require(period.is_power_of_two() && (8..ring.ring.degree).contains(&period), "the period does not fit")?;
        let encoder = Encoder::new(2 * period);
        ring.map(py, &Vec::from_iter(rows.as_slice()?.chunks_exact(period)), |row| {
            Ok(Diagonal(transform::Diagonal::new(&ring.ring, &encoder.encode(row, scale), limbs)))
        })
    }

    fn transform(
        &self,
        py: Python,
        x: Handle,
        babies: Vec<Py<SwitchKey>>,
        unmoved: Group,
        arms: Vec<(Py<SwitchKey>, Vec<Group>)>,
    ) -> PyResult<Ciphertext> {
        let (ring, x) = (self.ring.get(), get(&x));
        let (babies, unmoved) = (Vec::from_iter(babies.iter().map(|key| &key.get().0)), borrowed(&unmoved));
        let arms: Vec<transform::Arm> =
            arms.iter().map(|(key, groups)| (&key.get().0, groups.iter().map(borrowed).collect())).collect();
        let mut keys = babies.iter().chain(arms.iter().map(|(key, _)| key));
        let mut terms = arms.iter().flat_map(|(_, groups)| groups).flatten().chain(&unmoved);
        let extended = x.limbs() + ring.ring.special().len();
        require(x.limbs() > 1, "no prime is left to rescale by")?;
        require(keys.all(|key| key.limbs >= x.limbs()), "a rotation key was made for a lower level")?;
        require(terms.all(|(baby, x)| *baby <= babies.len() && x.0.len() == extended), "a diagonal does not fit")?;
        run(py, &ring.threads, || Ciphertext(transform::transform(&ring.ring, x, &babies, &unmoved, &arms)))
    }
}

fn borrowed(group: &Group) -> transform::Group<'_> {
    group.iter().map(|(baby, diagonal)| (*baby, &diagonal.get().0)).collect()
}
