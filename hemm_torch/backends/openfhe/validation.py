"""Checks serialized OpenFHE objects field by field, before OpenFHE parses them.

Its parser allocates whatever a length says, builds any context that it is handed, and takes a prime's root of unity
into a table that the whole process shares. So only bytes that differ from its own in their residues may reach it.
"""

import math
import struct
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hemm_torch.backends.openfhe.context import least_root
from hemm_torch.backends.openfhe.keys import TAG_LENGTH, OpenFheKeys, split_at_tag
from hemm_torch.backends.openfhe.recipe import raising_primes, recipe_of
from hemm_torch.backends.protocol import KeyRequest, Plaintext
from hemm_torch.core import Floats, Parameters

# A pointer is this mark and a number, whose top bit is set where the object follows.
_POINTER, _NEW = 2**30, 2**31
# The number of the context in an object's own bytes. Its chain and each prime follow a little later.
_CONTEXT, _CHAIN = 2, 4
_MAP_HEAD = struct.Struct("<BIQI")
_SLOT_GENERATOR = 5
_TO_SPARSE, _FROM_SPARSE = 4, 2


class Validator:
    """Raises `ValueError` for malformed bytes. What precedes the key tag, mainly the context, must match a sample."""

    def __init__(self, context: Any, parameters: Parameters, encode: Callable[[Floats, int], Plaintext]) -> None:
        self._context, self._parameters, self._encode = context, parameters, encode

    def ciphertext(self, item: bytes, limbs: int) -> None:
        head, slots, encoding = self._ciphertext_form
        cursor = self._after_header(item, head)
        cursor.polynomials(2, self._parameters.chain[:limbs])
        cursor.expect("<4I", slots, len(self._parameters.chain) - limbs, 0, 1)
        cursor.take("<dQ")  # Scaling factors, which manual scaling does not read.
        cursor.expect("<IIQ", encoding, cursor.fresh_number(), 0)
        cursor.end()

    def secret(self, item: bytes) -> None:
        cursor = self._after_header(item, self._heads["secret"])
        cursor.polynomial(self._parameters.chain)
        cursor.end()

    def keys(self, items: Sequence[bytes], request: KeyRequest) -> None:
        public = self._after_header(items[0], self._heads["public"])
        public.polynomials(2, self._parameters.chain)
        public.end()
        if request.relinearization:
            cursor = self._after_header(items[1], self._heads["relinearization"])
            cursor.switch_key()
            cursor.end()
        if request.rotations:
            self._rotations(items[-1], _elements(self._parameters, request))

    def _rotations(self, item: bytes, elements: list[int]) -> None:
        # The map is the first object, which moves every number up. Its first Galois element precedes the context.
        head, cursor = self._heads["rotations"], _Cursor(item, self._parameters, shift=1)
        cursor.expect("<BI", *_MAP_HEAD.unpack_from(head)[:2])
        (count,), recipe = cursor.take("<Q"), recipe_of(self._parameters)
        for position, element in enumerate(elements):
            if (count, *cursor.take("<I")) != (len(elements), element):
                raise ValueError("the keys lack a rotation that they claim, or have another")
            if position:
                cursor.expect("<4I", 1, cursor.fresh_number(), _POINTER, _CONTEXT + 1)
            else:
                cursor.literal(head[_MAP_HEAD.size :])
            cursor.tag()
            if recipe and element == 2 * recipe.ring_degree - _TO_SPARSE:
                for _ in range(2):
                    cursor.polynomials(1, raising_primes(self._parameters))
            else:
                cursor.switch_key()
        cursor.end()

    def _after_header(self, item: bytes, head: bytes) -> "_Cursor":
        cursor = _Cursor(item, self._parameters)
        cursor.literal(head)
        cursor.tag()
        return cursor

    @cached_property
    def _heads(self) -> dict[str, bytes]:
        secret, keys = OpenFheKeys.generate(self._context, KeyRequest({1: 1}, 1))
        return {name: split_at_tag(sample, keys.tag)[0] for name, sample in {"secret": secret, **vars(keys)}.items()}

    @cached_property
    def _ciphertext_form(self) -> tuple[bytes, int, int]:
        secret, zeros = self._context.KeyGen().secretKey, np.zeros(self._parameters.slots)
        sample = self._context.Encrypt(secret, self._encode(zeros, len(self._parameters.chain)))
        head, rest = split_at_tag(sample)
        trailer = struct.Struct("<4IdQIIQ")
        fields = trailer.unpack(rest[-trailer.size :])
        return head, fields[0], fields[6]


def _elements(parameters: Parameters, request: KeyRequest) -> list[int]:
    """Returns the sorted indices of OpenFHE's rotation keys: Galois elements, and two even ones for bootstrapping."""
    order, slots = 2 * parameters.ring_degree, parameters.slots
    elements = [pow(_SLOT_GENERATOR, step, order) if step < slots else order - 1 for step in request.rotations]
    return sorted(elements + ([order - _TO_SPARSE, order - _FROM_SPARSE] if recipe_of(parameters) else []))


class _Cursor:
    def __init__(self, item: bytes, parameters: Parameters, shift: int = 0) -> None:
        self._item, self._position, self._parameters = item, 0, parameters
        first, chain = _CHAIN + shift, parameters.chain
        self._shared: dict[int, object] = {first: chain, **dict(enumerate(chain, first + 1))}
        # The context also holds its encoding parameters and its scheme, which holds two objects for bootstrapping.
        self._next_number = first + len(chain) + (5 if recipe_of(parameters) else 3)
        self._versioned: set[str] = set()

    def take(self, form: str) -> tuple[Any, ...]:
        return struct.unpack(form, self._bytes(struct.calcsize(form)))

    def expect(self, form: str, *values: int) -> None:
        self.literal(struct.pack(form, *values))

    def literal(self, expected: bytes) -> None:
        self._require(self._bytes(len(expected)) == expected)

    def end(self) -> None:
        self._require(self._position == len(self._item))

    def fresh_number(self) -> int:
        self._next_number += 1
        return _NEW + self._next_number - 1

    def tag(self) -> None:
        self.expect("<Q", TAG_LENGTH)
        self._require(self._bytes(TAG_LENGTH).isalnum())

    def switch_key(self) -> None:
        chain, special = self._parameters.chain, self._parameters.special
        for _ in range(2):
            self.polynomials(len(self._parameters.digits(len(chain))), chain + special)

    def polynomials(self, count: int, primes: tuple[int, ...]) -> None:
        self.expect("<Q", count)
        for _ in range(count):
            self.polynomial(primes)

    def polynomial(self, primes: tuple[int, ...]) -> None:
        degree = self._parameters.ring_degree
        self._version("polynomial")
        self.expect("<Q", len(primes))
        for prime in primes:
            self._version("limb")
            self.expect("<IB", _POINTER, 1)
            self._version("vector")
            self.expect("<Q", degree)
            self._require(np.frombuffer(self._bytes(8 * degree), "<u8").max() < prime)
            self.expect("<QI", prime, 0)  # The zero stands for the NTT domain.
            self._prime(prime)
        self.expect("<I", 0)
        if self._defines(primes):
            self.expect("<II", 2 * degree, degree)
            for number in (math.prod(primes), 0, 0, 0):
                words = max(1, -(-number.bit_length() // 64))
                self.literal(struct.pack("<Q", words) + number.to_bytes(8 * words, "little"))
                self.expect("<I", number.bit_length())
            self.expect("<Q", len(primes))
            for prime in primes:
                self._prime(prime)

    def _prime(self, prime: int) -> None:
        if self._defines(prime):
            degree = self._parameters.ring_degree
            self.expect("<II4Q", 2 * degree, degree, prime, least_root(prime, degree), 0, 0)

    def _defines(self, value: object) -> bool:
        """Reads a pointer that must lead to `value`, and says whether its definition follows."""
        self.expect("<I", _POINTER)
        (number,) = self.take("<I")
        if number >= _NEW:
            self._require(number == self.fresh_number())
            self._shared[number - _NEW] = value
        self._require(self._shared.get(number % _NEW) == value)
        return bool(number >= _NEW)

    def _version(self, kind: str) -> None:
        """Reads a type's version number, which only the first object of that type carries."""
        if kind not in self._versioned:
            self._versioned.add(kind)
            self.expect("<I", 0)

    def _bytes(self, count: int) -> bytes:
        self._position += count
        self._require(self._position <= len(self._item))
        return self._item[self._position - count : self._position]

    def _require(self, condition: object) -> None:
        if not condition:
            raise ValueError(f"it departs from its form before byte {self._position}")
