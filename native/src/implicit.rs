//! Looks up the entries of a layer's matrix in its tensor of weights, as `hemm_torch.core.implicit` describes it.

/// For each row or each column: its site, what it adds to a position among the weights, and its factor.
pub struct Axis<'a> {
    pub sites: &'a [i64],
    pub indices: &'a [i64],
    pub factors: &'a [f64],
    /// A diagonal wraps around within runs of this many, which is a power of two.
    pub period: usize,
}

impl Axis<'_> {
    fn at(&self, start: usize, step: usize) -> Option<(i64, i64, f64)> {
        let position = start & !(self.period - 1) | (start + step) & (self.period - 1);
        Some((*self.sites.get(position)?, *self.indices.get(position)?, *self.factors.get(position)?))
    }
}

pub struct Implicit<'a, T> {
    pub values: &'a [T],
    pub rows: Axis<'a>,
    pub columns: Axis<'a>,
    /// The tap for each difference of two sites from `least` on, or a negative number if there is none.
    pub taps: &'a [i64],
    pub least: i64,
}

impl<T: Copy + Into<f64>> Implicit<'_, T> {
    /// Writes the diagonal that starts at this row and column. It gives `None` if anything lies out of bounds.
    pub fn diagonal<'a>(&self, row: usize, column: usize, entries: impl Iterator<Item = &'a mut f64>) -> Option<()> {
        for (step, entry) in entries.enumerate() {
            let (row, column) = (self.rows.at(row, step)?, self.columns.at(column, step)?);
            *entry = match self.taps.get((column.0 - row.0 - self.least) as usize) {
                Some(&tap) if tap >= 0 => {
                    (*self.values.get((row.1 + column.1 + tap) as usize)?).into() * (row.2 * column.2)
                }
                _ => 0.0,
            };
        }
        Some(())
    }
}
