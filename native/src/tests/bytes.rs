use super::*;
use crate::bytes;
use crate::encryption::{Ciphertext, SecretKey};
use crate::limb::Limb;

const BASIS: [usize; 3] = [0, 1, 3];

fn small_ring(degree: usize) -> Ring {
    ring(degree, &[50, 13, 32, 33], Arch::new())
}

fn assert_round_trip(ring: &Ring, x: &Ciphertext) {
    let written = bytes::write(ring, &BASIS, x);
    assert_eq!(written.len(), bytes::size(ring, &BASIS, x.seed.is_some()));
    let read = bytes::read(ring, &BASIS, &written).unwrap();
    assert_eq!(read.seed, x.seed);
    for (position, index) in BASIS.into_iter().enumerate() {
        let q = ring.primes[index].q;
        for (actual, expected) in read.limb(position).into_iter().zip(x.limb(position)) {
            assert_reduced_to(q, actual, residues(q, expected));
        }
    }
}

fn seeded(ring: &Ring) -> Ciphertext {
    SecretKey::generate(ring).sample(ring, &BASIS, |_| Limb::zeros(ring.degree))
}

#[test]
fn seeded_and_extreme_ciphertexts_survive_a_round_trip() {
    for ring in [16, 256].map(small_ring) {
        assert_round_trip(&ring, &seeded(&ring));
        for case in 0..4 {
            let limbs = |position: usize| {
                let cases = Draws::new().hard_cases(reduced_limit(ring.primes[BASIS[position]].q), ring.degree);
                [case, 3 - case].map(|case| Limb::from_slice(&cases[case]))
            };
            assert_round_trip(&ring, &Ciphertext::from_limbs(BASIS.len(), limbs));
        }
    }
}

#[test]
fn wrong_lengths_and_flags_are_refused() {
    let ring = small_ring(16);
    let x = seeded(&ring);
    for good in [bytes::write(&ring, &BASIS, &x), bytes::write(&ring, &BASIS, &Ciphertext::new(x.parts))] {
        assert!((0..good.len()).all(|length| bytes::read(&ring, &BASIS, &good[..length]).is_err()));
        assert!(bytes::read(&ring, &BASIS, &[&good[..], &[0]].concat()).is_err());
        assert!(bytes::read(&ring, &BASIS[..2], &good).is_err());
        for flag in (0..=u8::MAX).filter(|&flag| flag != good[0]) {
            assert!(bytes::read(&ring, &BASIS, &[&[flag], &good[1..]].concat()).is_err());
        }
    }
}

#[test]
fn a_residue_must_be_below_its_prime() {
    let ring = small_ring(16);
    let prime = ring.primes[0].q.prime;
    let accepts = |first_residue: u64| {
        let mut item = vec![0; bytes::size(&ring, &BASIS, false)];
        item[1..9].copy_from_slice(&first_residue.to_le_bytes());
        bytes::read(&ring, &BASIS, &item).is_ok()
    };
    assert_eq!([prime - 1, prime, (1 << 50) - 1].map(accepts), [true, false, false]);
}
