//! The wire form of a ciphertext or key digit: a flag byte, the seed if the flag is 1, then `b`,
//! then `a` if the flag is 0. A residue in [0, q) takes as many bits as q, least significant first.

use rayon::prelude::*;

use crate::encryption::Ciphertext;
use crate::limb::Limb;
use crate::modulus::Modulus;
use crate::ring::{Poly, Ring};
use crate::sampling::PublicSeed;

pub fn size(ring: &Ring, basis: &[usize], seeded: bool) -> usize {
    let part: usize = basis.iter().map(|&index| limb_size(ring, index)).sum();
    1 + part + if seeded { size_of::<PublicSeed>() } else { part }
}

fn limb_size(ring: &Ring, index: usize) -> usize {
    ring.degree / 8 * ring.primes[index].q.bits() as usize
}

pub fn write(ring: &Ring, basis: &[usize], x: &Ciphertext) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(size(ring, basis, x.seed.is_some()));
    bytes.push(u8::from(x.seed.is_some()));
    bytes.extend(x.seed.iter().flat_map(|seed| seed.0));
    for part in &x.parts[..if x.seed.is_some() { 1 } else { 2 }] {
        for (limb, &index) in part.iter().zip(basis) {
            pack(ring.primes[index].q, limb, &mut bytes);
        }
    }
    bytes
}

pub fn read(ring: &Ring, basis: &[usize], bytes: &[u8]) -> Result<Ciphertext, String> {
    let seeded = bytes.first() == Some(&1);
    let expected = size(ring, basis, seeded);
    if bytes.len() != expected || bytes[0] > 1 {
        return Err(format!(
            "{} bytes are not a ciphertext of {} primes, which has {expected}",
            bytes.len(),
            basis.len()
        ));
    }
    let mut rest = &bytes[1..];
    let mut take = |count: usize| rest.split_off(..count).expect("the length was checked");
    let seed = seeded.then(|| PublicSeed(take(size_of::<PublicSeed>()).try_into().expect("a seed's length")));
    let mut read_part = || -> Result<Poly, String> {
        basis.iter().map(|&index| unpack(ring.primes[index].q, take(limb_size(ring, index)), ring.degree)).collect()
    };
    let b = read_part()?;
    let a = match seed {
        Some(seed) => basis.par_iter().map(|&index| seed.expand(index, ring.primes[index].q, ring.degree)).collect(),
        None => read_part()?,
    };
    Ok(Ciphertext { parts: [b, a], seed })
}

pub fn pack(q: Modulus, limb: &[f64], bytes: &mut Vec<u8>) {
    let (mut buffer, mut held) = (0u128, 0);
    for &residue in limb {
        buffer |= u128::from(q.canonical(residue)) << held;
        held += q.bits();
        if held >= 64 {
            bytes.extend((buffer as u64).to_le_bytes());
            (buffer, held) = (buffer >> 64, held - 64);
        }
    }
    bytes.extend(&buffer.to_le_bytes()[..held as usize / 8]);
}

pub fn unpack(q: Modulus, bytes: &[u8], degree: usize) -> Result<Limb, String> {
    let padded = [bytes, &[0; 8]].concat();
    let mut limb = Limb::zeros(degree);
    for (start, residue) in (0..).step_by(q.bits() as usize).zip(limb.iter_mut()) {
        let word = u64::from_le_bytes(*padded[start / 8..].first_chunk().expect("the bytes are padded"));
        let value = word >> (start % 8) & ((1 << q.bits()) - 1);
        if value >= q.prime {
            return Err(format!("residue {value} is not below its prime {}", q.prime));
        }
        *residue = q.reduce(value as f64);
    }
    Ok(limb)
}
