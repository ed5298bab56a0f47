"""Predicted sizes against serialized ones."""

import pytest

from hemm_torch.backends.native import NativeBackend
from hemm_torch.backends.openfhe.ckks import OpenFheCkks
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.backends.seal.ckks import SealCkks
from hemm_torch.backends.seal.native import SealNativeBackend
from tests.backends.support import Party, make_parameters
from tests.support import needs_openfhe

REQUESTS = [KeyRequest(), KeyRequest(relinearization=3), KeyRequest({1: 4, 7: 1, 9: 3}, 2)]


@pytest.fixture(
    scope="module",
    params=[(50,), (33, 47), (45, 45, 45), "tenseal", "tenseal+native", pytest.param("openfhe", marks=needs_openfhe)],
    ids=str,
)
def party(request):
    if request.param == "tenseal":
        return Party(SealCkks(make_parameters(4096)))
    if request.param == "tenseal+native":
        return Party(SealNativeBackend(make_parameters()))
    if request.param == "openfhe":
        return Party(OpenFheCkks(make_parameters(4096, special=(45, 45))))
    return Party(NativeBackend(make_parameters(special=request.param)))


def about(party, size):
    """SEAL compresses and OpenFHE adds headers, so only native sizes are exact."""
    return pytest.approx(size, rel={"tenseal": 0.1, "openfhe": 0.02}.get(party.backend.name, 0))


@pytest.mark.parametrize("limbs", [1, 3, 4])
def test_ciphertext_sizes(party, limbs):
    backend = party.backend
    (x,) = party.encrypt(party.values(1), limbs)
    fresh, computed = backend.write_ciphertexts([x, *backend.add(party.keys, [(x, x)])])
    assert len(fresh) == about(party, backend.ciphertext_size(limbs, fresh=True))
    assert len(computed) == about(party, backend.ciphertext_size(limbs, fresh=False))


@pytest.mark.parametrize("wanted", REQUESTS)
def test_key_sizes(party, wanted):
    _, keys = party.backend.generate_keys(wanted)
    assert sum(map(len, party.backend.write_keys(keys))) == about(party, party.backend.key_size(wanted))
