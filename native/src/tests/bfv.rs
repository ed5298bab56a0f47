use super::*;
use crate::bfv::batching::Batching;
use crate::bfv::product::Multiplier;
use crate::bfv::{self, Scaled};
use crate::encryption::{Ciphertext, SecretKey};
use crate::switch_key::SwitchKey;

const DEGREE: usize = 64;

/// The least plaintext modulus, one among the primes' sizes, and the largest.
fn batchings() -> impl Iterator<Item = Batching> {
    [9, 41, 54].into_iter().map(|bits| Batching::new(DEGREE, primes(bits, DEGREE).next().unwrap()).unwrap())
}

/// Both rows of slots, for each of the hard cases.
fn slots(batching: &Batching) -> [Vec<i64>; 4] {
    let cases = Draws::new().hard_cases((batching.t.0 / 2) as f64, DEGREE);
    cases.map(|case| case.iter().map(|&x| x as i64).collect())
}

struct Party {
    ring: Ring,
    batching: Batching,
    secret: SecretKey,
}

impl Party {
    fn encrypt(&self, slots: &[i64], limbs: usize) -> Ciphertext {
        let scaled = Scaled::new(&self.ring, self.batching.t, self.batching.encode(slots), limbs);
        self.secret.sample(&self.ring, &Vec::from_iter(0..limbs), |index| scaled.coefficients(&self.ring, index))
    }

    #[track_caller]
    fn assert_holds(&self, x: &Ciphertext, expected: impl Fn(usize) -> i128) {
        let (t, mut actual) = (self.batching.t, vec![0; DEGREE]);
        self.batching.decode(bfv::decrypt(&self.ring, t, &self.secret, x), &mut actual);
        assert_eq!(actual, Vec::from_iter((0..DEGREE).map(|i| t.centred(expected(i).rem_euclid(t.0.into()) as u64))));
    }
}

/// The second chain's primes are so small that fewer auxiliary ones match them.
fn parties() -> impl Iterator<Item = Party> {
    let chains = [&[50, 50, 50, 50, 50][..], &[33, 30, 30, 30, 30, 30, 33]];
    let rings = arches().into_iter().flat_map(move |arch| chains.map(|bits| (bits, arch)));
    rings.flat_map(|(bits, arch)| {
        batchings().map(move |batching| {
            let ring = ring(DEGREE, bits, arch);
            Party { secret: SecretKey::generate(&ring), ring, batching }
        })
    })
}

#[test]
fn slots_survive_encryption_and_modulus_switching() {
    for party in parties() {
        for values in slots(&party.batching) {
            let x = party.encrypt(&values, party.ring.chain_length);
            for limbs in 3..=x.limbs() {
                party.assert_holds(&bfv::switch_modulus(&party.ring, x.clone(), limbs), |i| values[i].into());
            }
        }
    }
}

#[test]
fn sums_of_products_are_exact_whichever_factors_they_share() {
    // The first is longer than one batch of terms. In the others, either side has the fewer ciphertexts.
    let cases: [&[&[[usize; 2]]]; 3] = [
        &[&[[0, 1], [1, 2], [2, 3], [3, 0], [3, 3], [0, 0], [2, 1], [1, 3], [2, 2]]],
        &[&[[3, 0]], &[[3, 1], [3, 2]]],
        &[&[[0, 3], [1, 3]], &[[2, 3]]],
    ];
    for party in parties() {
        let (ring, top, values) = (&party.ring, party.ring.chain_length, slots(&party.batching));
        let key = SwitchKey::relinearization(ring, &party.secret, top);
        let multiplier = Multiplier::new(ring, party.batching.t.0);
        for (sums, limbs, kept) in cases.iter().flat_map(|sums| [(sums, top, top), (sums, top - 1, 3)]) {
            let xs = values.each_ref().map(|row| party.encrypt(row, limbs));
            let terms = Vec::from_iter(sums.iter().map(|sum| sum.iter().map(|pair| pair.map(|i| &xs[i])).collect()));
            for (result, sum) in multiplier.multiply(ring, &terms, &key, kept).iter().zip(*sums) {
                assert_eq!(result.limbs(), kept);
                let product = |[x, y]: [usize; 2], i: usize| i128::from(values[x][i]) * i128::from(values[y][i]);
                party.assert_holds(result, |i| sum.iter().map(|&pair| product(pair, i)).sum());
            }
        }
    }
}

#[test]
fn a_plaintext_modulus_without_slots_is_refused() {
    for modulus in [0, 1, 129, 193, primes(55, DEGREE).next().unwrap()] {
        assert!(Batching::new(DEGREE, modulus).is_err(), "{modulus} was accepted");
    }
}
