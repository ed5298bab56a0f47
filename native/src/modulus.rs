//! Exact arithmetic modulo one prime, on doubles.

use pulp::Arch;

/// Primes stay below this so that four times a prime is still a valid factor of [`Modulus::mul`].
pub const PRIME_LIMIT: u64 = 1 << 50;

/// The largest first factor of [`Modulus::mul`].
pub const FACTOR_LIMIT: f64 = (1u64 << 52) as f64;

/// The most products in one [`Modulus::dot`], whose quotient has to stay below 2^51.
pub const DOT_TERMS: usize = 7;

/// Adding and subtracting this rounds a magnitude below 2^51 to an integer.
const ROUNDER: f64 = (3u64 << 51) as f64;

/// Compiles a block once for each instruction set, and runs the copy that `arch` names.
/// Whatever the block calls has to be `#[inline(always)]` to be vectorized with it.
#[macro_export]
macro_rules! vectorized {
    ($arch:expr, $body:block) => {
        $crate::modulus::dispatch(
            $arch,
            #[inline(always)]
            || $body,
        )
    };
}

// The bound makes the closure `FnOnce`; an `FnMut` one is called through a shim that is not inlined.
#[inline(always)]
pub fn dispatch<T>(arch: Arch, body: impl FnOnce() -> T) -> T {
    arch.dispatch(body)
}

#[derive(Clone, Copy, Debug)]
pub struct Modulus {
    pub prime: u64,
    pub arch: Arch,
    value: f64,
    reciprocal: f64,
    /// Adding and subtracting this rounds to a multiple of the power of two above the prime.
    anchor: f64,
}

impl Modulus {
    pub fn new(prime: u64, arch: Arch) -> Self {
        assert!(prime < PRIME_LIMIT);
        let value = prime as f64;
        Self { prime, arch, value, reciprocal: value.recip(), anchor: ROUNDER * (2u64 << prime.ilog2()) as f64 }
    }

    pub fn bits(self) -> u32 {
        self.prime.ilog2() + 1
    }

    /// How many results of [`Self::mul`], each within q, fit on top of a reduced sum within 2^53.
    pub fn lazy_terms(self) -> usize {
        ((1 << 53) / self.prime - 1).min(1 << 20) as usize
    }

    /// For |x| ≤ 2^53, a *reduced* residue: at most q/2 + 1 in magnitude. Up to 2^51·q, one of at most q.
    #[inline(always)]
    pub fn reduce(self, x: f64) -> f64 {
        let quotient = x.mul_add(self.reciprocal, ROUNDER) - ROUNDER;
        (-quotient).mul_add(self.value, x)
    }

    /// A residue of a·b of at most (1/2 + |a|/2^53)·q + 1 in magnitude, for |a| ≤ 3·2^50 and reduced b,
    /// or for |a| < 2^52 and |b| < q/2: the quotient has to stay below 2^51.
    ///
    /// `high + low` is the product exactly. The quotient is off by 1/2 from its rounding and by a
    /// relative 2^-52 from `high` and `reciprocal`, so what is left of `high` fits a double.
    #[inline(always)]
    pub fn mul(self, a: f64, b: f64) -> f64 {
        let high = a * b;
        let low = a.mul_add(b, -high);
        let quotient = high.mul_add(self.reciprocal, ROUNDER) - ROUNDER;
        (-quotient).mul_add(self.value, high) + low
    }

    #[inline(always)]
    pub fn mul_reduced(self, a: f64, b: f64) -> f64 {
        self.reduce(self.mul(a, b))
    }

    /// The reduced residue of `sum + Σ a·b`, for up to [`DOT_TERMS`] pairs in which `a` is a reduced residue of any
    /// prime, and `b` one of this prime. The sum may be as large as the prime.
    ///
    /// `high` gathers the products rounded to the anchor's last place, and `low` exactly what that rounding lost.
    /// A term takes four operations this way, and seven through [`Self::mul`].
    #[inline(always)]
    pub fn dot<const N: usize>(self, sum: f64, a: [f64; N], b: [f64; N]) -> f64 {
        const { assert!(N <= DOT_TERMS) };
        let (mut high, mut low) = (self.anchor, sum);
        for i in 0..N {
            let next = a[i].mul_add(b[i], high);
            (high, low) = (next, low + a[i].mul_add(b[i], high - next));
        }
        self.reduce(self.reduce(high - self.anchor) + low)
    }

    /// Reduces an integer of any magnitude.
    pub fn reduce_wide(self, x: f64) -> f64 {
        self.center(if x.abs() < FACTOR_LIMIT { x as i64 } else { (x % self.value) as i64 })
    }

    pub fn center(self, x: i64) -> f64 {
        let prime = self.prime as i64;
        let residue = x.rem_euclid(prime);
        (if residue > prime / 2 { residue - prime } else { residue }) as f64
    }

    /// The representative in [0, q) of a reduced residue.
    #[inline(always)]
    pub fn canonical(self, x: f64) -> u64 {
        (if x < 0.0 { x + self.value } else { x }) as i64 as u64
    }

    pub fn product(self, factors: impl IntoIterator<Item = u64>) -> f64 {
        factors.into_iter().fold(1.0, |product, factor| self.mul_reduced(factor as f64, product))
    }

    pub fn pow(self, base: f64, exponent: u64) -> f64 {
        (0..u64::BITS - exponent.leading_zeros()).rev().fold(1.0, |power, bit| {
            let square = self.mul_reduced(power, power);
            if exponent >> bit & 1 == 1 { self.mul_reduced(square, base) } else { square }
        })
    }

    pub fn invert(self, x: f64) -> f64 {
        self.pow(x, self.prime - 2)
    }

    /// The least primitive root of unity of a power-of-two order. SEAL picks the same one.
    pub fn root_of_unity(self, order: u64) -> f64 {
        let root = (2..)
            .map(|candidate| self.pow(f64::from(candidate), (self.prime - 1) / order))
            .find(|&root| self.pow(root, order / 2) == -1.0)
            .expect("the order divides q - 1");
        let square = self.mul_reduced(root, root);
        std::iter::successors(Some(root), |&power| Some(self.mul_reduced(power, square)))
            .take(order as usize / 2)
            .min_by_key(|&power| self.canonical(power))
            .expect("the order is at least 2")
    }
}
