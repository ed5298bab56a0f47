//! Each bound is about seven deviations wide, so that a sound sampler never fails.

use std::collections::HashSet;

use super::*;
use crate::sampling::{self, PublicSeed};

const COUNT: usize = 1 << 18;

/// Pearson's test of how often each outcome occurs.
#[track_caller]
fn assert_distributed(outcomes: impl Iterator<Item = usize>, probabilities: &[f64]) {
    let mut counts = vec![0.0; probabilities.len()];
    outcomes.for_each(|outcome| counts[outcome] += 1.0);
    let total: f64 = counts.iter().sum();
    let statistic: f64 = counts.iter().zip(probabilities).map(|(n, p)| (n - total * p).powi(2) / (total * p)).sum();
    let freedom = (probabilities.len() - 1) as f64;
    assert!(statistic < freedom + 7.0 * (2.0 * freedom).sqrt() + 40.0, "chi-squared {statistic} on {freedom} degrees");
}

fn dot(x: &[f64], y: &[f64]) -> f64 {
    x.iter().zip(y).map(|(x, y)| x * y).sum()
}

#[track_caller]
fn assert_uncorrelated(x: &[f64], y: &[f64]) {
    let correlation = dot(x, y) / (dot(x, x) * dot(y, y)).sqrt();
    assert!(correlation.abs() < 7.0 / (x.len() as f64).sqrt(), "correlation {correlation}");
}

#[test]
fn neighbouring_secret_coefficients_are_uniform_and_independent() {
    let secret = sampling::ternary(COUNT);
    assert!(secret.iter().all(|x| [-1.0, 0.0, 1.0].contains(x)));
    assert_distributed(secret.chunks(2).map(|pair| (3.0 * pair[0] + pair[1] + 4.0) as usize), &[1.0 / 9.0; 9]);
}

#[test]
fn sparse_secrets_have_their_weight_with_uniform_places_and_signs() {
    let secrets: Vec<_> = (0..4096).map(|_| sampling::sparse_ternary(256, 32)).collect();
    assert!(secrets.iter().all(|secret| dot(secret, secret) == 32.0));
    let entries = secrets.iter().flat_map(|secret| secret.iter().enumerate().filter(|(_, x)| **x != 0.0));
    assert_distributed(entries.map(|(place, &x)| 2 * place + usize::from(x > 0.0)), &[1.0 / 512.0; 512]);
}

#[test]
fn errors_are_binomial_with_at_least_the_deviation_of_the_security_table() {
    let error = sampling::error(COUNT);
    let deviation = (dot(&error, &error) / COUNT as f64).sqrt();
    assert!((3.2..3.28).contains(&deviation), "deviation {deviation}");
    assert!(error.iter().all(|x| x.abs() <= 21.0 && x.fract() == 0.0));

    let (mut probabilities, mut exactly) = ([0.0; 21], 0.5f64.powi(42));
    for heads in 0..=42usize {
        probabilities[heads.clamp(11, 31) - 11] += exactly;
        exactly *= (42 - heads) as f64 / (heads + 1) as f64;
    }
    assert_distributed(error.iter().map(|x| (x.clamp(-10.0, 10.0) + 10.0) as usize), &probabilities);
    assert_uncorrelated(&error[1..], &error[..COUNT - 1]);
}

#[test]
fn expanded_residues_are_uniform_in_their_high_and_low_bits() {
    // Reducing instead of rejecting would show most at three quarters of a power of two.
    let awkward = |bits: u32| (3u64 << (bits - 2)..).find(|&candidate| primal_check::miller_rabin(candidate)).unwrap();
    for prime in [25, 32, 33, 50].map(awkward) {
        let q = Modulus::new(prime, Arch::new());
        let values = PublicSeed::fresh().expand(0, q, COUNT);
        assert!(values.iter().all(|x| x.abs() <= (prime / 2) as f64));
        assert_distributed(values.iter().map(|&x| (q.canonical(x) * 64 / prime) as usize), &[1.0 / 64.0; 64]);
        assert_distributed(values.iter().map(|&x| (q.canonical(x) % 64) as usize), &[1.0 / 64.0; 64]);
    }
    let values = PublicSeed::fresh().expand(0, Modulus::new(97, Arch::new()), COUNT);
    assert_distributed(values.iter().map(|x| (x + 48.0) as usize), &[1.0 / 97.0; 97]);
}

#[test]
fn a_seed_repeats_itself_but_its_streams_and_other_seeds_are_independent() {
    let (seed, q) = (PublicSeed::fresh(), moduli(16)[0]);
    let first = seed.expand(0, q, COUNT);
    assert!(first[..] == seed.expand(0, q, COUNT)[..]);
    assert_uncorrelated(&first, &seed.expand(1, q, COUNT));
    assert_uncorrelated(&first, &PublicSeed::fresh().expand(0, q, COUNT));
}

#[test]
fn every_call_draws_afresh() {
    assert_uncorrelated(&sampling::ternary(COUNT), &sampling::ternary(COUNT));
    assert_uncorrelated(&sampling::error(COUNT), &sampling::error(COUNT));
    let seeds: HashSet<_> = (0..4096).map(|_| PublicSeed::fresh().0).collect();
    assert_eq!(seeds.len(), 4096);
    assert_distributed(seeds.iter().flatten().map(|&byte| byte.into()), &[1.0 / 256.0; 256]);
}
