"""The public operations of the Rust `Bootstrapping`, with the same arguments, on the device."""

from collections.abc import Sequence
from functools import cache

from torch import Tensor

from hemm_torch.backends.cuda.conversion import Conversion, Lift, Limb
from hemm_torch.backends.cuda.device import Batch
from hemm_torch.backends.cuda.keys import Key
from hemm_torch.backends.cuda.keyswitch import Term
from hemm_torch.backends.cuda.ntt import Row
from hemm_torch.backends.cuda.ring import DeviceRing
from hemm_torch.backends.cuda.values import Ciphertext, addresses, ciphertexts, require


class DeviceBootstrapping:
    def __init__(self, ring: DeviceRing, entry: DeviceRing) -> None:
        """`entry` has the first prime of the ring's chain, and its first special one."""
        self._ring, self._entry, self._device, self._switching = ring, entry, ring.device, ring.switching
        self._raising = cache(self._new_raising)
        self._both_parts = entry.ntt.inverse_rows([Row(0, 0, 0), Row(0, 1, 1)])
        self._one_row = entry.ntt.rows([Row(0, 0, 0)])

    def raise_modulus(self, x: Ciphertext, inward: Key, outward: Key, limbs: int, divisor: int) -> Ciphertext:
        self._ring.check_limbs(limbs)
        sparse, raised = self.switch_ring(x, inward), self._device.empty(1, limbs, 2, self._ring.degree)
        self._raising(limbs)(1, self._device.batch([sparse.address]), Batch.of(raised))
        term = self._switching.of(ciphertexts(raised)[0], outward)
        return self._switching.switch([[term]], limbs, limbs, divisor)[0]

    def switch_ring(self, x: Ciphertext, key: Key) -> Ciphertext:
        require(x.limbs == 1, "only a ciphertext of one prime can switch its secret on the entry ring")
        return self._entry.rotate_sum([[(x, key)]])[0]

    def coefficients(self, x: Ciphertext) -> Tensor:
        require(x.limbs == 1, "only a ciphertext of one prime shows its coefficients")
        parts = self._device.empty(1, 2, self._entry.degree)
        self._entry.ntt.inverse(self._both_parts, 1, self._device.batch([x.address]), Batch.of(parts))
        return parts[0]

    def pack(self, parts: Tensor, keys: Sequence[Key]) -> Ciphertext:
        entry = self._entry
        require(bool(keys) and parts.shape == (1 + len(keys), entry.degree), "the parts do not fit the keys")
        transformed = self._device.empty(*parts.shape)
        entry.ntt.forward(self._one_row, len(parts), Batch.of(parts.contiguous()), Batch.of(transformed))
        b, *others = addresses(transformed)
        terms = [Term(None, 0, b), *(Term(key, a, 0) for key, a in zip(keys, others, strict=True))]
        return entry.switching.switch([terms], 1, 1)[0]

    def _new_raising(self, limbs: int) -> Conversion:
        lifts = [Lift([Limb(0, part)], [Limb(index, 2 * index + part) for index in range(limbs)]) for part in (0, 1)]
        return Conversion(self._ring.ntt, lifts)
