"""OpenFHE's own bootstrap, with the parameters that it picks itself."""

from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from experiments.harness.work import Trial, round_trip
from experiments.works.peers.inputs import RING_DEGREE, random_slots
from hemm_torch.backends.openfhe.library import library

_LEVEL_BUDGET = [3, 3]
_SCALE_BITS = 50
_SLOTS = RING_DEGREE // 2
# More would take more digits in each key, and slow it down.
_LEVELS_LEFT = 7
# The fewest digits of a key, and so the fastest, that leave those levels at 128 bits.
_DIGITS = 6


def prepare(workload: str, batch_size: int) -> Trial:
    start, openfhe = perf_counter(), library()
    depth = _LEVELS_LEFT + openfhe.CryptoContext.GetBootstrapDepth(_LEVEL_BUDGET, openfhe.UNIFORM_TERNARY)
    settings = openfhe.CCParamsCKKSRNS()
    settings.SetSecurityLevel(openfhe.HEStd_128_classic)
    settings.SetRingDim(RING_DEGREE)
    settings.SetSecretKeyDist(openfhe.UNIFORM_TERNARY)
    settings.SetScalingTechnique(openfhe.FLEXIBLEAUTO)
    settings.SetScalingModSize(_SCALE_BITS)
    settings.SetFirstModSize(_SCALE_BITS + 1)
    settings.SetMultiplicativeDepth(depth)
    settings.SetNumLargeDigits(_DIGITS)
    context = openfhe.GenCryptoContext(settings)
    for feature in (openfhe.PKE, openfhe.KEYSWITCH, openfhe.LEVELEDSHE, openfhe.ADVANCEDSHE, openfhe.FHE):
        context.Enable(feature)
    context.EvalBootstrapSetup(_LEVEL_BUDGET, [0, 0], _SLOTS)
    keys = context.KeyGen()
    context.EvalMultKeyGen(keys.secretKey)
    context.EvalBootstrapKeyGen(keys.secretKey, _SLOTS)

    def encrypt(slots: Tensor) -> Any:
        return context.Encrypt(keys.publicKey, context.MakeCKKSPackedPlaintext(slots[0].tolist(), 1, depth - 1))

    def decrypt(y: Any) -> Tensor:
        return torch.tensor([context.Decrypt(keys.secretKey, y).GetRealPackedValue()])

    call = round_trip(encrypt, context.EvalBootstrap, decrypt)
    return Trial(call, torch.clone, random_slots(batch_size), perf_counter() - start)
