//! Chebyshev series on plain numbers, which calibration evaluates on every activation of a model.

use pulp::Arch;

use crate::vectorized;

/// Enough values for several vectors, whose recurrences then overlap.
const BLOCK: usize = 32;

/// Replaces each value x by `Σ coefficients[k]·T_k((x - centre) / radius)`, by Clenshaw's recurrence.
pub fn evaluate(values: &mut [f64], coefficients: &[f64], centre: f64, radius: f64) {
    vectorized!(Arch::new(), {
        for chunk in values.chunks_mut(BLOCK) {
            let (mut twice, mut current, mut previous) = ([0.0; BLOCK], [0.0; BLOCK], [0.0; BLOCK]);
            twice.iter_mut().zip(&*chunk).for_each(|(twice, x)| *twice = (x - centre) * (2.0 / radius));
            for &coefficient in coefficients[1..].iter().rev() {
                for i in 0..BLOCK {
                    (current[i], previous[i]) = (twice[i].mul_add(current[i], coefficient - previous[i]), current[i]);
                }
            }
            for (i, value) in chunk.iter_mut().enumerate() {
                *value = twice[i] / 2.0 * current[i] - previous[i] + coefficients[0];
            }
        }
    });
}
