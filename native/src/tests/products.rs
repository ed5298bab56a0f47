use rayon::prelude::*;

use super::*;
use crate::encoding::Coefficients;
use crate::encryption::{Ciphertext, SecretKey};
use crate::limb::{Limb, TILE};
use crate::shared_factors::SharedFactors;
use crate::switch_key::SwitchKey;
use crate::{evaluate, products};

const BITS: [u32; 4] = [50, 30, 40, 50];

fn random(ring: &Ring, draws: &mut Draws, length: usize) -> Vec<Limb> {
    let limb = |index: usize| Limb::from_slice(&draws.uniform(reduced_limit(ring.primes[index].q) - 1.0, length));
    (0..ring.chain_length).map(limb).collect()
}

#[test]
fn sums_that_advance_together_take_plaintexts_of_every_period() {
    for (arch, degree) in arches().into_iter().flat_map(|arch| [(arch, 16), (arch, 2 * TILE)]) {
        let (ring, mut draws) = (ring(degree, &BITS, arch), Draws::new());
        let xs = Vec::from_iter((0..9).map(|_| Ciphertext::new([(); 2].map(|()| random(&ring, &mut draws, degree)))));
        let plains = Vec::from_iter((0..9).map(|shift| random(&ring, &mut draws, (degree >> shift).max(16))));
        let terms = |first: usize| Vec::from_iter(xs.iter().zip(&plains[first..]));
        let sums = Vec::from_iter((0..9).map(terms));
        for (result, terms) in products::with_plaintexts(&ring, &sums).iter().zip(&sums) {
            for (index, part) in (0..ring.chain_length).flat_map(|index| [(index, 0), (index, 1)]) {
                let q = ring.primes[index].q;
                let expected = |i: usize| {
                    let pairs = terms.iter().map(|(x, plain)| (x.limb(index)[part], &plain[index]));
                    pairs.map(|(x, plain)| product(q, x[i], plain[i * plain.len() / degree])).sum()
                };
                assert_reduced_to(q, result.limb(index)[part], (0..degree).map(expected));
            }
        }
    }
}

#[test]
fn factors_that_serve_many_terms_give_the_sums_that_each_alone_does() {
    for arch in arches() {
        let (ring, mut draws) = (ring(32, &BITS, arch), Draws::new());
        let xs = Vec::from_iter((0..20).map(|_| Ciphertext::new([(); 2].map(|()| random(&ring, &mut draws, 32)))));
        let sums = Vec::from_iter((0..12).map(|shift| Vec::from_iter(xs.iter().zip(&xs[shift..]))));
        let shared = SharedFactors::of(&sums).expect("each factor serves a dozen terms");
        assert!(SharedFactors::of(&sums[..1]).is_none());
        for index in 0..ring.chain_length {
            let q = ring.primes[index].q;
            for (limbs, alone) in shared.tensors(&ring, index).iter().zip(sums.chunks(1)) {
                for (limb, poly) in limbs.iter().zip(&products::tensors(&ring, alone, |polys| polys)[0]) {
                    assert_reduced_to(q, limb, residues(q, &poly[index]));
                }
            }
        }
    }
}

#[test]
fn a_rotation_permutes_the_message_also_after_its_key_was_written_out() {
    for (arch, degree) in arches().into_iter().flat_map(|arch| [(arch, 16), (arch, 4 * TILE), (arch, 32 * TILE)]) {
        let ring = ring(degree, &BITS, arch);
        let secret = SecretKey::generate(&ring);
        let message = Limb::from_slice(&Draws::new().uniform(1e12, degree));
        let x = secret.encrypt(&ring, &Coefficients::new(message), 3);
        for step in [1, 5, degree / 2, degree - 3] {
            let key = SwitchKey::rotation(&ring, &secret, step, 3);
            let copy = SwitchKey::from_digits(&ring, 3, key.digits().collect(), Some(step));
            let sources = ring.rotation_sources(step);
            let moved = Vec::from_iter(secret.phase(&ring, &x).iter().map(|limb| limb.permuted(&sources)));
            let expected = crate::basis::coefficients(&ring, moved);
            for y in evaluate::rotate(&ring, &x, &[&key, &copy]) {
                assert!(secret.decrypt(&ring, &y).iter().zip(&expected[..]).all(|(x, y)| (x - y).abs() < 1e4));
            }
        }
    }
}
