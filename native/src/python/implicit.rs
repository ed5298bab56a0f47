//! The diagonals of an implicit matrix, which a product in slots reads on every call.

use numpy::{PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray3, PyUntypedArrayMethods};
use pyo3::prelude::*;
use rayon::prelude::*;

use super::{require, run};
use crate::implicit::{Axis, Implicit};

const ENTRIES_FOR_A_TASK: usize = 1 << 14;

#[derive(FromPyObject)]
pub enum Values<'py> {
    Single(PyReadonlyArray1<'py, f32>),
    Double(PyReadonlyArray1<'py, f64>),
}

/// An axis, its period, and where each diagonal starts on it.
#[derive(FromPyObject)]
pub struct Starts<'py>(
    PyReadonlyArray1<'py, i64>,
    PyReadonlyArray1<'py, i64>,
    PyReadonlyArray1<'py, f64>,
    usize,
    PyReadonlyArray2<'py, i64>,
);

impl Starts<'_> {
    fn parts(&self, shape: [usize; 2]) -> PyResult<(Axis<'_>, &[i64])> {
        let Self(sites, indices, factors, period, starts) = self;
        require(period.is_power_of_two() && starts.shape() == shape, "the diagonals do not fit")?;
        let (sites, indices, factors) = (sites.as_slice()?, indices.as_slice()?, factors.as_slice()?);
        Ok((Axis { sites, indices, factors, period: *period }, starts.as_slice()?))
    }
}

/// Fills `entries`, of shape `(count, length, ways)`, with diagonals whose starts have the shape `(count, ways)`.
#[pyfunction]
pub fn implicit_diagonals(
    mut entries: PyReadwriteArray3<f64>,
    values: Values,
    rows: Starts,
    columns: Starts,
    taps: PyReadonlyArray1<i64>,
    least: i64,
    threads: Py<PyAny>,
) -> PyResult<()> {
    let (py, (count, length, ways)) = (entries.py(), entries.as_array().dim());
    require(length * ways > 0, "a diagonal needs an entry")?;
    let ((rows, first_rows), (columns, first_columns)) = (rows.parts([count, ways])?, columns.parts([count, ways])?);
    let (taps, starts, entries) = (taps.as_slice()?, [first_rows, first_columns], entries.as_slice_mut()?);
    let filled = match &values {
        Values::Single(values) => {
            let matrix = Implicit { values: values.as_slice()?, rows, columns, taps, least };
            run(py, &threads, || fill(&matrix, starts, entries, length, ways))
        }
        Values::Double(values) => {
            let matrix = Implicit { values: values.as_slice()?, rows, columns, taps, least };
            run(py, &threads, || fill(&matrix, starts, entries, length, ways))
        }
    };
    require(filled?.is_some(), "an entry lies outside the matrix")
}

fn fill<T: Copy + Into<f64> + Sync>(
    matrix: &Implicit<T>,
    [rows, columns]: [&[i64]; 2],
    entries: &mut [f64],
    length: usize,
    ways: usize,
) -> Option<()> {
    let lines = entries.par_chunks_mut(length * ways).with_min_len(ENTRIES_FOR_A_TASK.div_ceil(length));
    lines.zip(rows.par_chunks(ways).zip(columns.par_chunks(ways))).try_for_each(|(line, (rows, columns))| {
        (0..ways).try_for_each(|way| {
            matrix.diagonal(rows[way] as usize, columns[way] as usize, line[way..].iter_mut().step_by(ways))
        })
    })
}
