"""What is particular to OpenFHE: an optional import, its rule on primes, and its process-wide state."""

import gc
import json
import mmap
import multiprocessing
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import hemm_torch as hemm
from hemm_torch.backends.openfhe import library as openfhe_library
from hemm_torch.backends.openfhe.ckks import OpenFheCkks
from hemm_torch.backends.openfhe.library import library
from hemm_torch.backends.registry import open_backend
from hemm_torch.compiler.parameters.moduli import general_parameters
from hemm_torch.core.parameters import find_primes
from tests.backends.support import Party, make_parameters
from tests.support import assert_matches, needs_openfhe

ROOT = Path(__file__).parents[2]
PARAMETERS = make_parameters(special=(60,))

WITHOUT_OPENFHE = """
import pytest, torch
import hemm_torch as hemm

client = hemm.Client(depth=0, bound=2)
assert client.decrypt(client.encrypt(torch.ones(1))).round() == 1
spec = hemm.convert(torch.neg, torch.ones(2)).spec
for use in (
    lambda: hemm.convert(torch.neg, torch.ones(2), backend="openfhe"),
    lambda: hemm.Client(depth=1, bound=1, backend="openfhe"),
    lambda: hemm.Client(spec, backend="openfhe"),
):
    with pytest.raises(hemm.HemmError, match=r"{cause}.*CPython 3\\.10.*3\\.12"):
        use()
"""


@pytest.mark.parametrize("state", ["missing", "broken"])
def test_the_package_works_without_it(state, tmp_path):
    (tmp_path / "openfhe.py").write_text("raise ImportError('GLIBC_2.38 not found')")
    setup, cause = {
        "missing": ("sys.modules['openfhe'] = None", "halted"),
        "broken": (f"sys.path.insert(0, {str(tmp_path)!r})", "GLIBC_2.38 not found"),
    }[state]
    script = f"import sys; {setup}" + WITHOUT_OPENFHE.format(cause=cause)
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_another_version_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "openfhe", SimpleNamespace(__version__="1.6.10"))
    monkeypatch.setattr(openfhe_library, "_loaded", openfhe_library._loaded.__wrapped__)
    with pytest.raises(hemm.HemmError, match=r"needs OpenFHE 1\.6\.1, not 1\.6\.10"):
        library()


@needs_openfhe
@pytest.mark.parametrize("bound", [1e-6, 100, 1e9])
@pytest.mark.parametrize("depth", [0, 1, 4, 9, 16])
def test_keys_use_the_primes_of_the_parameters_and_no_others(depth, bound):
    parameters = general_parameters(OpenFheCkks, None, depth, bound)
    party = Party(OpenFheCkks(parameters), [])
    saved = library().Serialize(party.keys.relinearization, library().JSON)
    moduli = set()

    def collect(entry):
        if "cm" in entry and isinstance(entry["cm"]["v"], int):
            moduli.add(entry["cm"]["v"])
        return entry

    json.loads(saved, object_hook=collect)
    assert moduli == set(parameters.chain + parameters.special)


@needs_openfhe
@pytest.mark.parametrize(
    "parameters",
    [
        make_parameters(special=(53,)),
        make_parameters(special=(50, 50, 50)),
        replace(PARAMETERS, special=(find_primes(256, [60, 60])[1],)),
    ],
    ids=["too near a digit", "uneven digits", "not the largest"],
)
def test_special_primes_that_it_would_not_derive_are_refused(parameters):
    with pytest.raises(hemm.HemmError, match="cannot run these parameters"):
        open_backend("openfhe", parameters)


def tags_in_the_process(context):
    return set(context.GetAllEvalMultKeys()), set(context.GetAllEvalAutomorphismKeys())


@needs_openfhe
def test_its_key_maps_keep_no_client_and_lose_nothing_else():
    backend = OpenFheCkks(PARAMETERS)
    context, stranger = backend.context, backend.context.KeyGen().secretKey
    context.EvalMultKeyGen(stranger)
    context.EvalRotateKeyGen(stranger, [2])
    try:
        party = Party(backend)
        values = party.values(1)
        (x,) = party.encrypt(values)
        party.assert_holds(backend.rotate(party.keys, [(x, [1])])[0], np.roll(values, -1))
        with pytest.raises(hemm.HemmError, match="cannot rotate"):
            backend.rotate(party.keys, [(x, [2])])
        assert tags_in_the_process(context) == ({stranger.GetKeyTag()},) * 2
        (theirs,) = backend.encrypt(stranger, values, party.scale, party.top)
        rotated = backend.decrypt(stranger, [context.EvalRotate(theirs, 2)], party.scale)
        np.testing.assert_allclose(rotated, np.roll(values, -2), atol=1e-5)
    finally:
        library().ClearEvalMultKeys()
        context.ClearEvalAutomorphismKeys()


@needs_openfhe
def test_memory_levels_off_as_clients_come_and_go():
    backend = OpenFheCkks(make_parameters(8192, special=(60,)))

    def resident_after(clients):
        for _ in range(clients):
            party = Party(backend)
            backend.rotate(party.keys, [(*party.encrypt(party.values(1)), [1])])
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    before = resident_after(3)
    assert resident_after(20) - before < 5 * backend.key_size(Party(backend).request)


@needs_openfhe
def test_dropping_a_copy_of_the_keys_leaves_the_original_working():
    client, x = hemm.Client(depth=2, bound=10, backend="openfhe"), torch.rand(5)
    pickle.loads(pickle.dumps(client.public_keys))
    gc.collect()
    encrypted = client.encrypt(x)
    assert_matches(client.decrypt((encrypted * encrypted).sum()), (x * x).sum())


@needs_openfhe
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_refused():
    party, context = Party(OpenFheCkks(PARAMETERS)), multiprocessing.get_context("fork")

    def encrypt():
        with pytest.raises(hemm.HemmError, match="spawn"):
            party.encrypt(party.values(1))

    child = context.Process(target=encrypt, daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@needs_openfhe
def test_values_too_small_for_the_scale_encode_as_zero():
    party = Party(OpenFheCkks(PARAMETERS))
    party.assert_holds(party.encrypt(party.values(1) * 1e-20), np.zeros((1, PARAMETERS.slots)))


@needs_openfhe
def test_objects_of_other_parameters_are_refused():
    ours, theirs = Party(OpenFheCkks(PARAMETERS)), Party(OpenFheCkks(make_parameters(special=(59,))))
    with pytest.raises(hemm.HemmError, match="made for other parameters"):
        ours.backend.read_ciphertexts(theirs.backend.write_ciphertexts(theirs.encrypt(theirs.values(1))), ours.top)
    with pytest.raises(hemm.HemmError, match="other parameters"):
        ours.backend.read_keys(theirs.backend.write_keys(theirs.keys), ours.request)
