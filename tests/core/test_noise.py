"""The predicted noise against the real one."""

import math

import numpy as np
import pytest

from hemm_torch.backends.native import NativeBackend
from hemm_torch.backends.openfhe.ckks import OpenFheCkks
from hemm_torch.backends.seal.ckks import SealCkks
from hemm_torch.backends.simulate import Simulator
from hemm_torch.core import noise
from hemm_torch.core.sparse import Matrix
from tests.backends.support import STEPS, Party, make_parameters
from tests.support import needs_openfhe

RINGS = {
    "one-special": {"degree": 1024},
    "large-ring": {"degree": 8192},
    "small-special": {"degree": 1024, "special": (40,)},
    "large-special": {"degree": 1024, "base": (42,), "special": (50,)},
    "two-special": {"degree": 1024, "special": (43, 43)},
    "short-base": {"degree": 8192, "base": (40,), "special": (44,)},
    "even-digits": {"degree": 1024, "special": (45, 45)},
    "three-special": {"degree": 1024, "special": (50, 50, 50)},
}


def errors(party):
    """What each operation leaves in the slots, before division by the scale."""
    backend, keys, scale, top = party.backend, party.keys, party.scale, party.top
    values, weights = party.values(3), party.values(3)
    xs, plains = party.encrypt(values), backend.encode(weights, scale, top)
    products = backend.multiply_plain(keys, [list(zip(xs, plains, strict=True))])
    matrix, lower = np.array([[100.0, -7, 1]]), party.product_scale(top)
    rolled = [np.roll(row, -step) for row, step in zip(values, STEPS, strict=True)]
    results = {
        "encrypt": (xs, values, scale),
        "encrypt_public": (backend.encrypt_public(keys, values, scale, top), values, scale),
        "encode": (backend.add_plain([(xs[0], plains[0])]), party.decrypt(xs[:1]) + weights[0], scale),
        "combine": (backend.combine(keys, Matrix.from_dense(matrix), xs), matrix @ values, scale),
        "multiply_plain": (products, (values * weights).sum(0), scale**2),
        "rescale": (backend.rescale(products), (values * weights).sum(0), lower),
        "multiply": (backend.multiply(keys, [[(xs[0], xs[1])]]), values[0] * values[1], lower),
        "rotate": (backend.rotate(keys, [(xs[0], [1])])[0], rolled[0], scale),
        "rotate_low": (backend.rotate(keys, [(*backend.truncate(xs[:1], 1), [1])])[0], rolled[0], scale),
        "rotate_sum": (backend.rotate_sum(keys, [list(zip(xs, STEPS, strict=True))]), sum(rolled), scale),
    }
    return {name: (party.decrypt(ys, at) - expected) * at for name, (ys, expected, at) in results.items()}


@pytest.mark.parametrize("ring", RINGS)
def test_simulated_noise_is_within_two_bits_of_native(ring):
    parameters = make_parameters(**RINGS[ring])
    real, simulated = (
        errors(Party(NativeBackend(parameters))),
        errors(Party(Simulator(parameters, np.random.default_rng(1)))),
    )
    gaps = {name: math.log2(simulated[name].std() / real[name].std()) for name in real}
    assert max(map(abs, gaps.values())) < 2, gaps


@pytest.mark.parametrize(
    ("kind", "ring"),
    [(SealCkks, ring) for ring in ("one-special", "large-ring", "small-special", "large-special")]
    + [pytest.param(OpenFheCkks, ring, marks=needs_openfhe) for ring in ("large-special", "short-base", "even-digits")],
)
@pytest.mark.usefixtures("_own_noise_only")
def test_predictions_cover_the_worst_slot_of_the_libraries(kind, ring):
    parameters = make_parameters(**RINGS[ring])
    real = errors(Party(kind(parameters)))
    predicted = {
        "encode": noise.encoding(parameters),
        "encrypt": noise.encryption(parameters),
        "encrypt_public": noise.public_encryption(parameters, kind.traits),
        "rescale": noise.rounding(parameters),
        "multiply": noise.rounding(parameters),
        "rotate": noise.key_switching(parameters, len(parameters.chain), kind.traits),
        "rotate_low": noise.key_switching(parameters, 1, kind.traits),
    }
    # A product of two Gaussians has exponential tails, so the worst of many slots lies far out.
    worst = {name: np.abs(real[name]).max() / deviation for name, deviation in predicted.items()}
    assert max(worst.values()) < 20, worst
    assert min(worst.values()) > 1 / 100, worst


def test_without_a_generator_the_simulator_is_exact():
    exact = errors(Party(Simulator(make_parameters())))
    assert all(np.abs(error).max() < 0.01 for name, error in exact.items() if name != "multiply_plain")


@pytest.mark.parametrize("size", [2**13, 2**16, 2**21])
def test_draws_of_noise_add_up_like_independent_ones(size):
    generator, values = np.random.default_rng(0), np.zeros(size)
    for _ in range(4):
        values = noise.added(values, 3.0, generator)
    assert values.std() == pytest.approx(6, rel=0.03)
