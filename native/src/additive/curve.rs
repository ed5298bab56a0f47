//! The two groups of prime order, with what the `group` traits lack.

use curve25519_dalek::RistrettoPoint;
use group::{Group, GroupEncoding};
use p256::ProjectivePoint;
use p256::elliptic_curve::BatchNormalize;

/// Enough of an encoding that two different points never share it by chance.
pub type Fingerprint = [u8; 16];

pub trait Curve: Group + GroupEncoding {
    /// From the library's precomputed table, in constant time.
    fn times_generator(scalar: &Self::Scalar) -> Self;

    /// All share one field inversion.
    fn fingerprints(points: &[Self]) -> Vec<Fingerprint>;

    fn scalar(value: i64) -> Self::Scalar {
        let magnitude = Self::Scalar::from(value.unsigned_abs());
        if value < 0 { -magnitude } else { magnitude }
    }

    fn whole(value: i64) -> Self {
        Self::times_generator(&Self::scalar(value))
    }

    /// `None` unless the bytes encode an element of the group.
    fn read(bytes: &[u8]) -> Option<Self> {
        let mut encoding = Self::Repr::default();
        (bytes.len() == encoding.as_ref().len()).then(|| encoding.as_mut().copy_from_slice(bytes))?;
        Self::from_bytes(&encoding).into()
    }
}

fn fingerprint(encoding: &[u8]) -> Fingerprint {
    *encoding.first_chunk().expect("a point has 32 bytes or more")
}

impl Curve for RistrettoPoint {
    fn times_generator(scalar: &Self::Scalar) -> Self {
        Self::mul_base(scalar)
    }

    fn fingerprints(points: &[Self]) -> Vec<Fingerprint> {
        // Only the doubles can be encoded in a batch, and they tell points apart just as well.
        Self::double_and_compress_batch(points).iter().map(|double| fingerprint(double.as_bytes())).collect()
    }
}

impl Curve for ProjectivePoint {
    fn times_generator(scalar: &Self::Scalar) -> Self {
        Self::mul_by_generator(scalar)
    }

    fn fingerprints(points: &[Self]) -> Vec<Fingerprint> {
        let affine = <Self as BatchNormalize<[Self]>>::batch_normalize(points);
        affine.iter().map(|point| fingerprint(&point.to_bytes())).collect()
    }
}
