"""Plans that are in coefficients throughout, on the device from their inputs to their outputs."""

from unittest import mock

import pytest
import torch
from torch import nn

import hemm_torch as hemm
from hemm_torch.backends.cuda.arrays import DeviceArray
from hemm_torch.backends.cuda.coefficients import CudaCoefficientBackend
from hemm_torch.compiler.schedule import estimate
from tests.backends.cuda.test_models import spy
from tests.support import ALGORITHMS, allow_coefficients_at_any_size, assert_matches, in_coefficients, small

X, W, V = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) for shape in ((20, 70), (70, 9), (20, 5)))


@pytest.fixture(autouse=True)
def _at_any_size(cuda, monkeypatch):
    allow_coefficients_at_any_size(monkeypatch)


def check(function, *example, **options):
    """Only the two parts of each result may come back."""
    model, client = small(function, example, **options)
    assert in_coefficients(model.spec)
    inputs = [getattr(x, "tensor", x) for x in example]
    with spy(DeviceArray, "fetched") as fetched:
        result = model.cuda()(*client.encrypt(*example))
    assert fetched.call_count == 2 * result.ciphertext_count > 0
    assert_matches(client.decrypt(result), function(*inputs))
    return model, client


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("rows", "options"), [(70, {}), (5, {"precision": 22}), (5, {"rlwe_only": True})])
def test_weights(algorithm, rows, options):
    check(nn.Linear(20, 9), torch.rand(rows, 20), algorithm=algorithm, **options)


@pytest.mark.parametrize("algorithm", ["packed-rows", "blas-precomputed"])
def test_few_rows_on_a_slow_link(algorithm):
    check(nn.Linear(20, 9), torch.rand(3, 20), algorithm=algorithm, bandwidth=1e3)


@pytest.mark.parametrize("algorithm", ["blas-transpose", "blas-rgsw"])
@pytest.mark.parametrize("options", [{}, {"precision": 20}, {"rlwe_only": True}])
def test_two_ciphertexts(algorithm, options):
    check(torch.matmul, X.double(), W.double(), algorithm=algorithm, **options)


def test_a_plain_input_a_masked_result_and_a_device_for_gemms():
    check(lambda x, w: (x @ w)[:, ::2], X, hemm.plain(W), algorithm="blas", gemm_device="cpu")


def test_sums_and_transposes_between_products():
    check(lambda x: hemm.transpose(2 * x + x @ (W @ W.T)) @ V + 1, X)


def test_three_keys(monkeypatch):
    monkeypatch.setattr(estimate, "MAX_KEY_BYTES", 30_000)
    assert check(hemm.transpose, X)[0].plan.rotation_keys == 3


def test_keys_and_weights_stay_while_they_fit_and_stream_otherwise(cuda, monkeypatch):
    def doubles_sent(model, client):
        (request,) = client.encrypt(X)
        with mock.patch.object(cuda, "upload", wraps=cuda.upload) as upload:
            assert_matches(client.decrypt(model(request)), X @ W)
        arrays = [torch.as_tensor(call.args[0]) for call in upload.call_args_list]
        return sum(x.numel() for x in arrays if x.dtype == torch.float64)

    model, client = check(lambda x: x @ W, X, algorithm="blas-mlwe")
    (request,) = client.encrypt(X)[0].store.ciphertexts.items
    (key,) = client.public_keys.evaluator.keys.values()
    assert doubles_sent(model, client) == 2 * request.b.size
    monkeypatch.setattr(cuda, "free_bytes", lambda: 0)
    model, client = model.cpu().cuda(), hemm.Client(model.spec, insecure=True)
    assert [doubles_sent(model, client) for _ in range(2)] == [2 * request.b.size + 2 * key.b.size + W.numel()] * 2


def test_no_secret_can_reach_the_device():
    for name in ("generate_keys", "encrypt", "decrypt", "read_secret", "write_secret"):
        assert not hasattr(CudaCoefficientBackend, name)
