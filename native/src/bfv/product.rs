//! The product of two BFV ciphertexts, after Kim, Polyakov and Zucca, "Revisiting Homomorphic Encryption Schemes for
//! Finite Fields" (2021).
//!
//! One factor is switched from its modulus Q to an auxiliary modulus P of about the same size, and both are extended
//! to QP. Their tensor product times t/P is the result modulo Q. Whatever wraps around QP vanishes modulo Q, so a sum
//! of any length is scaled and relinearized once.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ptr;

use rayon::prelude::*;

use crate::basis::{self, Lifted};
use crate::dot;
use crate::encryption::Ciphertext;
use crate::keyswitch::Decomposition;
use crate::limb::{self, Limb, TILE};
use crate::modulus::{Modulus, PRIME_LIMIT};
use crate::ring::{Poly, Ring};
use crate::switch_key::SwitchKey;

/// The terms whose factors are extended together, and are then read while they are in cache.
const TERMS_AT_ONCE: usize = 4;

pub type Term<'a> = [&'a Ciphertext; 2];

/// Which modulus a factor has when it is extended.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Role {
    Kept,
    Switched,
}

/// The chain of a ring, with the primes of P in the place of its special ones. No key or ciphertext that leaves a
/// product is modulo these, so they do not count against security.
pub struct Multiplier {
    wide: Ring,
    plain_modulus: u64,
}

impl Multiplier {
    pub fn new(ring: &Ring, plain_modulus: u64) -> Self {
        let chain = Vec::from_iter(ring.primes[..ring.chain_length].iter().map(|prime| prime.q.prime));
        let step = 2 * ring.degree as u64;
        let candidates = (1..PRIME_LIMIT / step).rev().map(|multiple| multiple * step + 1);
        let unused = candidates.filter(|prime| primal_check::miller_rabin(*prime) && !chain.contains(prime));
        let auxiliary = Vec::from_iter(unused.take(chain.len()));
        let wide = Ring::new(ring.degree, &chain, &auxiliary, ring.primes[0].q.arch).expect("the primes suit the ring");
        Self { wide, plain_modulus }
    }

    /// Each `Σ x·y`, relinearized, and switched to its first `kept` primes. All factors have the same primes.
    pub fn multiply(&self, ring: &Ring, sums: &[Vec<Term>], key: &SwitchKey, kept: usize) -> Vec<Ciphertext> {
        let basis = self.basis(sums[0][0][0].limbs());
        let factors = Factors::new(self, &basis, sums);
        let finish = |terms: &Vec<Term>| {
            let tensor = self.tensor(&factors, terms).into_par_iter().map(|poly| self.scaled_down(&basis, poly));
            let [constant, linear, quadratic]: [Poly; 3] = tensor.collect::<Vec<_>>().try_into().ok().expect("3 parts");
            let switched = Decomposition::new(ring, &quadratic, &[&constant, &linear]).switch(key);
            switched.divide(ring, &ring.extended(basis.limbs), kept)
        };
        sums.par_iter().map(finish).collect()
    }

    /// Takes the fewest primes for which P > Q/2. Switching to them then adds less noise than a rotation does.
    fn basis(&self, limbs: usize) -> Basis {
        let bits = |index: usize| (self.wide.primes[index].q.prime as f64).log2();
        let (mut indices, mut lacking) = (Vec::from_iter(0..limbs), (0..limbs).map(bits).sum::<f64>() - 1.0);
        for index in self.wide.special() {
            if lacking > 0.0 {
                indices.push(index);
                lacking -= bits(index);
            }
        }
        Basis { indices, limbs }
    }

    /// The same integer coefficients, modulo QP.
    fn extended(&self, basis: &Basis, poly: &Poly) -> Poly {
        let lifted = Lifted::new(&self.wide, basis.chain().to_vec(), poly.clone());
        let added = self.transformed(basis.auxiliary(), lifted.coefficients(basis.auxiliary()).collect());
        [poly.clone(), added].concat()
    }

    /// The coefficients times P/Q and rounded, modulo QP. That is `(P·x - r) / Q`, where r is P·x modulo Q.
    fn switched(&self, basis: &Basis, poly: &Poly) -> Poly {
        let (wide, chain, auxiliary) = (&self.wide, basis.chain(), basis.auxiliary());
        let product = |indices: &[usize], q: Modulus| wide.product(indices.iter().copied(), q);
        let remainder = Lifted::scaled(wide, chain.to_vec(), poly.clone(), |q| product(auxiliary, q));
        let mut quotient = Vec::from_iter(remainder.coefficients(auxiliary));
        for (limb, &index) in quotient.iter_mut().zip(auxiliary) {
            let p = wide.primes[index].q;
            limb::scale(p, limb, -p.invert(product(chain, p)));
        }
        let lifted = Lifted::from_coefficients(wide, auxiliary.to_vec(), quotient.clone());
        self.transformed(&basis.indices, lifted.coefficients(chain).chain(quotient).collect())
    }

    fn transformed(&self, indices: &[usize], mut limbs: Vec<Limb>) -> Poly {
        limbs.par_iter_mut().zip(indices).for_each(|(limb, &index)| self.wide.primes[index].ntt.forward(limb));
        limbs
    }

    /// The three coefficients of the sum of products as a polynomial in the secret, modulo QP.
    fn tensor(&self, factors: &Factors, terms: &[Term]) -> [Poly; 3] {
        let (degree, indices) = (self.wide.degree, &factors.basis.indices);
        let mut sums = Vec::from_iter(indices.iter().map(|_| [(); 3].map(|()| Limb::zeros(degree))));
        for batch in terms.chunks(TERMS_AT_ONCE) {
            let pairs: Vec<_> = batch.par_iter().map(|&term| factors.of(term)).collect();
            sums.par_iter_mut().zip(indices).enumerate().for_each(|(position, (sums, &index))| {
                let terms = Vec::from_iter(pairs.iter().map(|[x, y]| [x.limb(position), y.limb(position)]));
                for start in (0..degree).step_by(TILE) {
                    let tiles = sums.each_mut().map(|sum| &mut sum[start..degree.min(start + TILE)]);
                    dot::add_terms(self.wide.primes[index].q, tiles, start, &terms);
                }
            });
        }
        let mut parts = [(); 3].map(|()| Poly::new());
        for limbs in sums {
            parts.iter_mut().zip(limbs).for_each(|(part, limb)| part.push(limb));
        }
        parts
    }

    /// A polynomial modulo QP times t/P, rounded, modulo Q.
    fn scaled_down(&self, basis: &Basis, mut poly: Poly) -> Poly {
        for (limb, &index) in poly.iter_mut().zip(&basis.indices) {
            let q = self.wide.primes[index].q;
            limb::scale(q, limb, q.center(self.plain_modulus as i64));
        }
        basis::divide(&self.wide, poly, &basis.indices, basis.limbs)
    }
}

/// The indices of the primes of Q, and then of those of P.
struct Basis {
    indices: Vec<usize>,
    limbs: usize,
}

impl Basis {
    fn chain(&self) -> &[usize] {
        &self.indices[..self.limbs]
    }

    fn auxiliary(&self) -> &[usize] {
        &self.indices[self.limbs..]
    }
}

/// Extends factors to QP, which is most of a product's cost. Those that serve several terms are extended once and
/// kept, and the others when they are needed.
struct Factors<'a> {
    multiplier: &'a Multiplier,
    basis: &'a Basis,
    /// Those of each term's first and second factor.
    roles: [Role; 2],
    /// By role and address.
    shared: HashMap<(Role, usize), Ciphertext>,
}

impl<'a> Factors<'a> {
    fn new(multiplier: &'a Multiplier, basis: &'a Basis, sums: &[Vec<Term>]) -> Self {
        let uses = [0, 1].map(|side| {
            let mut uses = HashMap::new();
            for term in sums.iter().flatten() {
                uses.entry(address(term[side])).or_insert((term[side], 0)).1 += 1;
            }
            uses
        });
        // Switching costs more, so it goes to the side with fewer ciphertexts.
        let roles =
            if uses[0].len() < uses[1].len() { [Role::Switched, Role::Kept] } else { [Role::Kept, Role::Switched] };
        let mut factors = Self { multiplier, basis, roles, shared: HashMap::new() };
        let all =
            uses.iter().zip(roles).flat_map(|(uses, role)| uses.values().map(move |&(x, count)| (role, x, count)));
        let repeated = Vec::from_iter(all.filter(|&(.., count)| count > 1));
        factors.shared =
            repeated.into_par_iter().map(|(role, x, _)| ((role, address(x)), factors.extend(role, x))).collect();
        factors
    }

    fn of(&self, term: Term) -> [Cow<'_, Ciphertext>; 2] {
        let factor = |side: usize| {
            let (role, x) = (self.roles[side], term[side]);
            self.shared.get(&(role, address(x))).map_or_else(|| Cow::Owned(self.extend(role, x)), Cow::Borrowed)
        };
        rayon::join(|| factor(0), || factor(1)).into()
    }

    fn extend(&self, role: Role, x: &Ciphertext) -> Ciphertext {
        let extend = if role == Role::Kept { Multiplier::extended } else { Multiplier::switched };
        let part = |number: usize| extend(self.multiplier, self.basis, &x.parts[number]);
        Ciphertext::new(rayon::join(|| part(0), || part(1)).into())
    }
}

fn address(x: &Ciphertext) -> usize {
    ptr::from_ref(x).addr()
}
