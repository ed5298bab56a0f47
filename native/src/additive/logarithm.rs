//! Small signed discrete logarithms, by baby steps and giant steps.

use std::collections::HashMap;
use std::iter::successors;

use rayon::prelude::*;

use super::curve::{Curve, Fingerprint};

/// Points that share a field inversion.
const BATCH: usize = 512;

pub struct Table<C> {
    radius: i32,
    /// The logarithms in `-radius..radius`.
    baby_steps: HashMap<Fingerprint, i32>,
    giant_step: C,
}

impl<C: Curve> Table<C> {
    pub fn new(radius: i32) -> Self {
        let batch = |first: i32| {
            let points = successors(Some(C::whole(first.into())), |point| Some(*point + C::generator()));
            C::fingerprints(&points.take(BATCH).collect::<Vec<_>>()).into_iter().zip(first..radius)
        };
        let baby_steps = (-radius..radius).into_par_iter().step_by(BATCH).flat_map_iter(batch).collect();
        Self { radius, baby_steps, giant_step: C::whole(2 * i64::from(radius)) }
    }

    /// `None` if one of them is past `±bound`.
    pub fn logarithms(&self, points: &[C], bound: i64) -> Option<Vec<i64>> {
        let share = points.len().div_ceil(4 * rayon::current_num_threads()).clamp(1, BATCH);
        let found: Option<Vec<_>> = points.par_chunks(share).map(|some| self.search(some, bound)).collect();
        Some(found?.concat()).filter(|values| values.iter().all(|value| value.abs() <= bound))
    }

    /// Walks outward from zero, both ways, since results are mostly far smaller than their bound.
    fn search(&self, points: &[C], bound: i64) -> Option<Vec<i64>> {
        let stride = 2 * i64::from(self.radius);
        let mut found = vec![None; points.len()];
        // Each walker has a point's position, what it has taken off that point, and the remainder.
        let mut walkers: Vec<(usize, i64, C)> = (points.iter().enumerate())
            .flat_map(|(position, &point)| [(position, 0, point), (position, -stride, point + self.giant_step)])
            .collect();
        let mut steps = 1;
        while let Some(&(_, taken, _)) = walkers.first() {
            if taken > bound + stride {
                return None;
            }
            let mut visited = Vec::with_capacity(walkers.len() * steps);
            for walker in &mut walkers {
                let (stride, step) = if walker.1 < 0 { (-stride, -self.giant_step) } else { (stride, self.giant_step) };
                for _ in 0..steps {
                    visited.push(*walker);
                    *walker = (walker.0, walker.1 + stride, walker.2 - step);
                }
            }
            let remainders: Vec<C> = visited.iter().map(|visit| visit.2).collect();
            for (fingerprint, (position, taken, _)) in C::fingerprints(&remainders).iter().zip(visited) {
                if let Some(&rest) = self.baby_steps.get(fingerprint) {
                    found[position] = Some(taken + i64::from(rest));
                }
            }
            walkers.retain(|walker| found[walker.0].is_none());
            steps = (2 * steps).min(BATCH.div_ceil(walkers.len().max(1)));
        }
        found.into_iter().collect()
    }
}
