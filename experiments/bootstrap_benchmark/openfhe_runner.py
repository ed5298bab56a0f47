"""Measure a bootstrap on OpenFHE alone, with the parameters that it picks itself. Arguments: LEVELS RESULT."""

import sys
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from experiments.bootstrap_benchmark.workload import RING_DEGREE, SLOTS, measure_into
from experiments.measurement import Pipeline
from hemm_torch.backends.openfhe.library import library

_LEVEL_BUDGET = [3, 3]
_SCALE_BITS = 50
# The fewest digits of a key, and so the fastest, that leave 7 levels at 128 bits.
_DIGITS = 6


def prepare(levels: int) -> Pipeline:
    start, openfhe = perf_counter(), library()
    depth = levels + openfhe.CryptoContext.GetBootstrapDepth(_LEVEL_BUDGET, openfhe.UNIFORM_TERNARY)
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
    context.EvalBootstrapSetup(_LEVEL_BUDGET, [0, 0], SLOTS)
    keys = context.KeyGen()
    context.EvalMultKeyGen(keys.secretKey)
    context.EvalBootstrapKeyGen(keys.secretKey, SLOTS)

    def encrypt(slots: Tensor) -> Any:
        return context.Encrypt(keys.publicKey, context.MakeCKKSPackedPlaintext(slots[0].tolist(), 1, depth - 1))

    return Pipeline(
        encrypt=encrypt,
        serve=context.EvalBootstrap,
        decrypt=lambda y: torch.tensor([context.Decrypt(keys.secretKey, y).GetRealPackedValue()]),
        setup_seconds=perf_counter() - start,
    )


def main(levels: str, result: str) -> None:
    measure_into(result, prepare(int(levels)))


if __name__ == "__main__":
    main(*sys.argv[1:])
