use super::*;
use crate::basis::{self, Lifted};
use crate::limb::Limb;
use crate::ring::Poly;

const DEGREE: usize = 64;

/// Any of their products fits an `i128`.
const BITS: [u32; 4] = [50, 14, 25, 36];

fn rings() -> impl Iterator<Item = Ring> {
    arches().into_iter().map(|arch| ring(DEGREE, &BITS, arch))
}

fn modulus(ring: &Ring, indices: &[usize]) -> i128 {
    indices.iter().map(|&index| i128::from(ring.primes[index].q.prime)).product()
}

/// Spread over ±modulus/2. Within a relative 2^-50 of its ends, either representative may result.
fn spread(modulus: i128) -> Vec<i128> {
    let (end, mut draws) = (modulus / 2 - (modulus >> 45) - 1, Draws::new());
    let draw = || ((u128::from(draws.0.next_u64()) << 63 ^ u128::from(draws.0.next_u64())) as i128) % (2 * end) - end;
    [0, 1, -1, end, -end].into_iter().chain(std::iter::repeat_with(draw)).take(DEGREE).collect()
}

fn limb(ring: &Ring, index: usize, coefficients: &[i128]) -> Limb {
    let prime = i128::from(ring.primes[index].q.prime);
    ring.transform(index, &Vec::from_iter(coefficients.iter().map(|x| (x % prime) as f64)))
}

fn poly(ring: &Ring, indices: &[usize], coefficients: &[i128]) -> Poly {
    indices.iter().map(|&index| limb(ring, index, coefficients)).collect()
}

#[track_caller]
fn assert_holds(ring: &Ring, index: usize, actual: &Limb, coefficients: &[i128]) {
    let q = ring.primes[index].q;
    assert_reduced_to(q, actual, residues(q, &limb(ring, index, coefficients)));
}

#[test]
fn base_conversion_gives_the_centred_representative() {
    for ring in rings() {
        for indices in [&[0][..], &[1], &[0, 1], &[2, 3], &[0, 2, 3]] {
            let coefficients = spread(modulus(&ring, indices));
            let lifted = Lifted::new(&ring, indices.to_vec(), poly(&ring, indices, &coefficients));
            for (target, limb) in lifted.coefficients(&ring.all()).enumerate() {
                assert_holds(&ring, target, &ring.transform(target, &limb), &coefficients);
            }
        }
    }
}

#[test]
fn division_rounds_to_the_nearest_integer() {
    for ring in rings() {
        for (indices, kept) in [(&[0, 1][..], 1), (&[0, 1, 2], 2), (&[0, 1, 3], 1), (&[0, 1, 2, 3], 1)] {
            let (coefficients, divisor) = (spread(modulus(&ring, indices)), modulus(&ring, &indices[kept..]));
            // Far from a tie, which may round either way.
            let remainders = spread(divisor);
            let expected: Vec<_> = coefficients.iter().map(|x| x / divisor).collect();
            let dividend: Vec<_> = expected.iter().zip(remainders.iter().rev()).map(|(x, r)| x * divisor + r).collect();
            let quotient = basis::divide(&ring, poly(&ring, indices, &dividend), indices, kept);
            assert_eq!(quotient.len(), kept);
            quotient.iter().enumerate().for_each(|(index, limb)| assert_holds(&ring, index, limb, &expected));
        }
    }
}

#[test]
fn coefficients_come_back_exactly_when_small_and_to_a_double_when_large() {
    let all = [0, 1, 2, 3];
    for ring in rings() {
        for (size, tolerance) in [(1 << 20, 0.0), (1 << 53, 0.0), (modulus(&ring, &all), 1e-15)] {
            let expected = spread(size);
            for (actual, &expected) in basis::coefficients(&ring, poly(&ring, &all, &expected)).iter().zip(&expected) {
                assert!((actual - expected as f64).abs() <= tolerance * actual.abs(), "{actual} is not {expected}");
            }
        }
    }
}
