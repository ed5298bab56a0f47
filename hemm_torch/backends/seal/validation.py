"""Checks SEAL's binary form before SEAL reads it.

SEAL's parser trusts the sizes that it meets. So the bytes are unpacked here, every field is compared with the one
value that it may have, and SEAL gets a plain copy under its own version number.
"""

import io
import struct
from collections.abc import Collection, Sequence
from typing import BinaryIO

import zstandard

from hemm_torch.backends.seal.files import HEADER, UNCOMPRESSED, ZSTANDARD, header, signature
from hemm_torch.core import HemmError

# The magic number, the header's length and the major version. The minor one does not change the form.
_STABLE = 4


class Form:
    """Checks serialized ciphertexts and keys over these primes, and copies them. A public key is a ciphertext too."""

    def __init__(self, parms_id: Sequence[int], degree: int, primes: Sequence[int], *, ntt: bool) -> None:
        self._parms_id, self._limbs = struct.pack("<4Q", *parms_id), len(primes)
        self._words = 2 * degree * len(primes)
        # The scale is 1, and so is BGV's correction factor.
        self._fields = self._parms_id + struct.pack("<?QQQdQ", ntt, 2, degree, len(primes), 1.0, 1)
        self._size = len(self._fields) + HEADER.size + 8 + 8 * self._words
        # Half of what random residues take. A shorter item would unpack to far more than it holds.
        self._least = degree // 8 * sum(prime.bit_length() - 1 for prime in primes)

    def ciphertext(self, item: bytes) -> bytes:
        body, copy = self._opened(item, 1), io.BytesIO()
        self._ciphertext(body, copy)
        return self._closed(body, copy)

    def switch_keys(self, item: bytes, places: int, held: Collection[int]) -> bytes:
        """Checks and copies a table of switching keys with this many `places`, where only those `held` are filled."""
        digits = self._limbs - 1
        body, copy = self._opened(item, len(held) * digits), io.BytesIO()
        copy.write(header(40 + 8 * places + len(held) * digits * (HEADER.size + self._size)))
        _copy_expected(body, copy, self._parms_id + struct.pack("<Q", places))
        for place in range(places):
            if _read(body, 8) != (count := struct.pack("<Q", digits * (place in held))):
                raise HemmError("These keys lack a rotation that they claim, or have another. Save them again.")
            copy.write(count)
            for _ in range(digits * (place in held)):
                _require_header(_read(body, HEADER.size), self._size)
                self._ciphertext(body, copy)
        return self._closed(body, copy)

    def _ciphertext(self, body: BinaryIO, copy: BinaryIO) -> None:
        copy.write(header(self._size))
        _copy_expected(body, copy, self._fields)
        _require_header(_read(body, HEADER.size), 8 + 8 * self._words)
        copy.write(header(8 + 8 * self._words))
        _copy_expected(body, copy, struct.pack("<Q", self._words))
        # SEAL compares the residues with their primes.
        copy.write(_read(body, 8 * self._words))

    def _opened(self, item: bytes, count: int) -> BinaryIO:
        _require(len(item) >= HEADER.size + count * self._least)
        start, mode, size = HEADER.unpack_from(item)
        _require(start[:_STABLE] == signature()[:_STABLE] and mode in (UNCOMPRESSED, ZSTANDARD) and size == len(item))
        stream = io.BytesIO(item)
        stream.seek(HEADER.size)
        return stream if mode == UNCOMPRESSED else zstandard.ZstdDecompressor().stream_reader(stream)

    def _closed(self, body: BinaryIO, copy: io.BytesIO) -> bytes:
        _require(_unpacked(body, 1) == b"")
        return copy.getvalue()


def _require_header(found: bytes, size: int) -> None:
    wanted = header(size)
    _require(found[:_STABLE] == wanted[:_STABLE] and found[_STABLE + 1 :] == wanted[_STABLE + 1 :])


def _copy_expected(body: BinaryIO, copy: BinaryIO, expected: bytes) -> None:
    _require(_read(body, len(expected)) == expected)
    copy.write(expected)


def _read(body: BinaryIO, size: int) -> bytes:
    data = _unpacked(body, size) or b""
    _require(len(data) == size)
    return data


def _unpacked(body: BinaryIO, size: int) -> bytes | None:
    try:
        return body.read(size)
    except zstandard.ZstdError:
        return None


def _require(condition: bool) -> None:
    if not condition:
        raise HemmError("These bytes are not what SEAL writes for these parameters, so they are damaged. Resend them.")
