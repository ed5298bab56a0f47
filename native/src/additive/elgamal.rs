//! The scheme: `m` under the key `xG` is `(rG, rxG + mG)`.

use group::ff::PrimeField;
use rayon::prelude::*;
use zeroize::{Zeroize, Zeroizing};

use super::circuit::Circuit;
use super::curve::Curve;
use crate::sampling;

#[derive(Clone, Copy)]
pub struct Ciphertext<C>(pub [C; 2]);

impl<C: Curve> Ciphertext<C> {
    pub fn shifted(&self, message: &C) -> Self {
        Self([self.0[0], self.0[1] + message])
    }

    pub fn write(&self) -> Vec<u8> {
        [self.0[0].to_bytes().as_ref(), self.0[1].to_bytes().as_ref()].concat()
    }

    pub fn read(bytes: &[u8]) -> Option<Self> {
        let (first, second) = bytes.split_at(bytes.len() / 2);
        Some(Self([C::read(first)?, C::read(second)?]))
    }
}

pub struct PublicKey<C>(pub C);

impl<C: Curve> PublicKey<C> {
    /// The identity is refused too: it would hide nothing.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        C::read(bytes).filter(|point| !bool::from(point.is_identity())).map(Self)
    }

    pub fn encrypt(&self, value: i64) -> Ciphertext<C> {
        let r = sampling::scalar();
        Ciphertext([C::times_generator(&r), self.0 * r + C::whole(value)])
    }
}

pub struct SecretKey<C: Curve<Scalar: Zeroize>>(Zeroizing<C::Scalar>);

impl<C: Curve<Scalar: Zeroize>> SecretKey<C> {
    pub fn fresh() -> Self {
        Self(Zeroizing::new(sampling::scalar()))
    }

    pub fn write(&self) -> Vec<u8> {
        self.0.to_repr().as_ref().to_vec()
    }

    pub fn read(bytes: &[u8]) -> Option<Self> {
        let mut encoding = <C::Scalar as PrimeField>::Repr::default();
        (bytes.len() == encoding.as_ref().len()).then(|| encoding.as_mut().copy_from_slice(bytes))?;
        C::Scalar::from_repr(encoding).into_option().map(|scalar| Self(Zeroizing::new(scalar)))
    }

    pub fn public(&self) -> PublicKey<C> {
        PublicKey(C::times_generator(&self.0))
    }

    /// As with the public key, but both points are multiples of the generator, which has a table.
    pub fn encrypt(&self, value: i64) -> Ciphertext<C> {
        let r: C::Scalar = sampling::scalar();
        Ciphertext([C::times_generator(&r), C::times_generator(&(r * *self.0 + C::scalar(value)))])
    }

    /// `mG`
    pub fn unmask(&self, x: &Ciphertext<C>) -> C {
        x.0[1] - x.0[0] * *self.0
    }
}

/// Runs the circuit on each run of its inputs. The two points of a ciphertext never meet, so each is a task.
pub fn evaluate<C: Curve>(circuit: &Circuit, xs: &[&Ciphertext<C>]) -> Vec<Ciphertext<C>> {
    let block = |inputs: &[&Ciphertext<C>]| {
        let half = |part: usize| circuit.run(inputs.iter().map(|x| x.0[part]));
        let (first, second) = rayon::join(|| half(0), || half(1));
        first.into_iter().zip(second).map(|(first, second)| Ciphertext([first, second]))
    };
    xs.par_chunks(circuit.inputs).flat_map_iter(block).collect()
}
