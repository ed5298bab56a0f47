//! Checks and runs the arguments of `Ring.transform`.

use pyo3::prelude::*;

use super::{Ciphertext, Plaintext, Ring, SwitchKey, require, run};
use crate::{encryption, switch_key, transform};

pub type Keys = Vec<Py<SwitchKey>>;
pub type Group = Vec<(usize, Py<Plaintext>)>;
pub type Arm = (Py<SwitchKey>, Vec<Group>);

pub fn transform(
    ring: &Ring,
    py: Python,
    x: &encryption::Ciphertext,
    babies: &Keys,
    unmoved: &Group,
    arms: &[Arm],
    folds: &[Keys],
) -> PyResult<Ciphertext> {
    let (babies, unmoved, folds) = (keys(babies), group(unmoved), Vec::from_iter(folds.iter().map(keys)));
    let arms = Vec::from_iter(arms.iter().map(|(key, own)| (&key.get().0, Vec::from_iter(own.iter().map(group)))));
    let mut keys = babies.iter().chain(arms.iter().map(|(key, _)| key)).chain(folds.iter().flatten());
    let mut terms = arms.iter().flat_map(|(_, groups)| groups).flatten().chain(&unmoved);
    let extended = ring.ring.extended(x.limbs()).len();
    require(x.limbs() > 1, "no prime is left to rescale by")?;
    require(keys.all(|key| key.limbs >= x.limbs()), "a rotation key was made for a lower level")?;
    require(terms.all(|(baby, x)| *baby <= babies.len() && x.0.len() == extended), "a diagonal does not fit")?;
    run(py, &ring.threads, || Ciphertext(transform::transform(&ring.ring, x, &babies, &unmoved, &arms, &folds)))
}

fn keys(keys: &Keys) -> Vec<&switch_key::SwitchKey> {
    keys.iter().map(|key| &key.get().0).collect()
}

fn group(group: &Group) -> transform::Group<'_> {
    group.iter().map(|(baby, diagonal)| (*baby, &diagonal.get().0)).collect()
}
