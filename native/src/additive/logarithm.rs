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
    ///
    /// Every point takes all giant steps that the bound allows, so that the time does not tell its value.
    pub fn logarithms(&self, points: &[C], bound: i64) -> Option<Vec<i64>> {
        let stride = 2 * i64::from(self.radius);
        let reach = (bound + stride / 2) / stride;
        let steps = (2 * reach + 1) as usize;
        let run = steps.min(BATCH);
        let jump = C::whole(stride * run as i64);
        let starts: Vec<C> =
            successors(Some(C::whole(reach * stride)), |start| Some(*start - jump)).take(steps.div_ceil(run)).collect();
        let group = (BATCH / run).min(points.len().div_ceil(4 * rayon::current_num_threads())).max(1);

        let search = |some: &[C]| {
            let runs = starts.par_iter().enumerate().map(|(number, &start)| {
                let first = (number * run) as i64 - reach;
                self.walk(some, start, run).map(|found| found.map(|value| value + first * stride)).collect()
            });
            runs.reduce(|| vec![None; some.len()], |a: Vec<_>, b| a.iter().zip(b).map(|(a, b)| a.or(b)).collect())
        };
        let found: Vec<Option<i64>> = points.par_chunks(group).flat_map_iter(search).collect();
        found.into_iter().map(|value| value.filter(|value| value.abs() <= bound)).collect()
    }

    /// The logarithm of each point plus `start`, if it lies within that many giant steps.
    fn walk(&self, points: &[C], start: C, steps: usize) -> impl Iterator<Item = Option<i64>> {
        let visits = |point: &C| successors(Some(*point + start), |rest| Some(*rest - self.giant_step)).take(steps);
        let remainders: Vec<C> = points.iter().flat_map(visits).collect();
        let mut found = vec![None; points.len()];
        for (visit, fingerprint) in C::fingerprints(&remainders).iter().enumerate() {
            if let Some(&rest) = self.baby_steps.get(fingerprint) {
                found[visit / steps] = Some((visit % steps) as i64 * 2 * i64::from(self.radius) + i64::from(rest));
            }
        }
        found.into_iter()
    }
}
