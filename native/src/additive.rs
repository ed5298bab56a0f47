//! EC-ElGamal with the message in the exponent. Each module uses only those declared before it.

pub mod curve;

pub mod circuit;

pub mod logarithm;

pub mod elgamal;

#[cfg(feature = "python")]
pub mod python;
