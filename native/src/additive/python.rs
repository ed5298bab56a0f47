//! `hemm_torch._native.ristretto255` and `.p256`: the same names for each curve. Each call is threaded, without the GIL.

use numpy::{PyArray1, PyReadonlyArray1, PyReadonlyArray2};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use rayon::prelude::*;

use super::circuit::Circuit;
use super::curve::Curve;
use super::{elgamal, logarithm};
use crate::interruption::checkpoint;
use crate::python::run_on as run;

fn map<A: Sync, B: Send>(py: Python, threads: usize, items: &[A], each: impl Fn(&A) -> B + Sync) -> PyResult<Vec<B>> {
    run(py, threads, || items.par_iter().inspect(|_| checkpoint()).map(&each).collect())
}

fn invalid(what: &str) -> PyErr {
    PyValueError::new_err(format!("invalid {what}"))
}

// A Python class cannot be generic.
macro_rules! bindings {
    ($name:ident, $point:ty) => {
        #[pymodule]
        pub mod $name {
            use super::*;

            type Point = $point;

            #[pyclass(frozen)]
            struct Ciphertext(elgamal::Ciphertext<Point>);

            #[pyclass(frozen)]
            struct Table(logarithm::Table<Point>);

            #[pymethods]
            impl Table {
                #[new]
                fn new(py: Python, radius: i32, threads: usize) -> PyResult<Self> {
                    let table = (radius > 0).then(|| run(py, threads, || logarithm::Table::new(radius)));
                    table.ok_or_else(|| invalid("radius"))?.map(Self)
                }
            }

            #[pyclass(frozen)]
            struct PublicKey(elgamal::PublicKey<Point>);

            #[pymethods]
            impl PublicKey {
                #[new]
                fn new(bytes: &[u8]) -> PyResult<Self> {
                    elgamal::PublicKey::read(bytes).map(Self).ok_or_else(|| invalid("point"))
                }

                fn write(&self) -> Vec<u8> {
                    group::GroupEncoding::to_bytes(&self.0.0).to_vec()
                }

                fn encrypt(&self, py: Python, values: Vec<i64>, threads: usize) -> PyResult<Vec<Ciphertext>> {
                    map(py, threads, &values, |&value| Ciphertext(self.0.encrypt(value)))
                }
            }

            #[pyclass(frozen)]
            struct SecretKey(elgamal::SecretKey<Point>);

            #[pymethods]
            impl SecretKey {
                #[new]
                fn new() -> Self {
                    Self(elgamal::SecretKey::fresh())
                }

                #[staticmethod]
                fn read(bytes: &[u8]) -> PyResult<Self> {
                    elgamal::SecretKey::read(bytes).map(Self).ok_or_else(|| invalid("scalar"))
                }

                fn write(&self) -> Vec<u8> {
                    self.0.write()
                }

                fn public(&self) -> PublicKey {
                    PublicKey(self.0.public())
                }

                fn encrypt(&self, py: Python, values: Vec<i64>, threads: usize) -> PyResult<Vec<Ciphertext>> {
                    map(py, threads, &values, |&value| Ciphertext(self.0.encrypt(value)))
                }

                fn decrypt<'py>(
                    &self,
                    py: Python<'py>,
                    xs: Vec<Py<Ciphertext>>,
                    table: &Table,
                    bound: i64,
                    threads: usize,
                ) -> PyResult<Option<Bound<'py, PyArray1<i64>>>> {
                    let points = map(py, threads, &xs, |x| self.0.unmask(&x.get().0))?;
                    let values = run(py, threads, || table.0.logarithms(&points, bound))?;
                    Ok(values.map(|values| PyArray1::from_vec(py, values)))
                }
            }

            #[pyfunction]
            fn evaluate(
                py: Python,
                sizes: (usize, usize),
                code: PyReadonlyArray2<u32>,
                ladders: PyReadonlyArray2<u64>,
                outputs: PyReadonlyArray1<u32>,
                xs: Vec<Py<Ciphertext>>,
                threads: usize,
            ) -> PyResult<Vec<Ciphertext>> {
                let (code, ladders) = (code.as_slice()?.as_chunks().0, ladders.as_slice()?.as_chunks().0);
                let (inputs, registers) = sizes;
                let circuit = Circuit { inputs, registers, code, ladders, outputs: outputs.as_slice()? };
                if !circuit.is_valid() || !xs.len().is_multiple_of(inputs) {
                    return Err(invalid("circuit"));
                }
                let xs: Vec<_> = xs.iter().map(|x| &x.get().0).collect();
                Ok(run(py, threads, || elgamal::evaluate(&circuit, &xs))?.into_iter().map(Ciphertext).collect())
            }

            /// Adds `values` to each run of that many ciphertexts.
            #[pyfunction]
            fn shift(
                py: Python,
                xs: Vec<Py<Ciphertext>>,
                values: Vec<i64>,
                threads: usize,
            ) -> PyResult<Vec<Ciphertext>> {
                let messages = map(py, threads, &values, |&value| Point::whole(value))?;
                let pairs: Vec<_> = xs.iter().zip(messages.iter().cycle()).collect();
                map(py, threads, &pairs, |(x, message)| Ciphertext(x.get().0.shifted(message)))
            }

            #[pyfunction]
            fn write(py: Python, xs: Vec<Py<Ciphertext>>, threads: usize) -> PyResult<Vec<Vec<u8>>> {
                map(py, threads, &xs, |x| x.get().0.write())
            }

            #[pyfunction]
            fn read(py: Python, items: Vec<PyBackedBytes>, threads: usize) -> PyResult<Vec<Ciphertext>> {
                let xs = map(py, threads, &items, |item| elgamal::Ciphertext::read(item))?;
                xs.into_iter().map(|x| x.map(Ciphertext).ok_or_else(|| invalid("point"))).collect()
            }
        }
    };
}

bindings!(ristretto255, curve25519_dalek::RistrettoPoint);
bindings!(p256, ::p256::ProjectivePoint);
