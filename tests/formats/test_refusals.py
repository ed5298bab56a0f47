"""A file that is damaged, mistaken or made up gets an error that says which."""

import pickle
import struct
import zlib
from dataclasses import replace

import pytest
import torch
from torch import nn

import hemm_torch as hemm
from hemm_torch.backends.seal import files
from hemm_torch.deploy.files import from_bytes, to_bytes
from hemm_torch.formats import container
from tests.formats.support import FIXTURES, Parts, again
from tests.support import assert_matches, general_client, needs_openfhe, small

FOLDER = FIXTURES / "1"


def refused(data, cause, keys=None, **options):
    with pytest.raises(hemm.HemmError, match=f"^this file.*{cause}"):
        from_bytes(bytes(data), keys, name="this file", **options)


def test_every_truncation_and_every_flipped_byte_is_noticed():
    data = (FOLDER / "masked.spec").read_bytes()
    refused(b"", "is empty")
    for size in range(1, len(data)):
        refused(data[:size], "is truncated")
    for position in range(len(data)):
        flipped = bytearray(data)
        flipped[position] ^= 1 << position % 8
        refused(flipped, "is corrupt" if position >= 8 else "is not a file of hemm_torch")
    refused(data + b"\0", "1 bytes follow its end")


def test_other_formats_kinds_and_versions():
    data = (FOLDER / "masked.keys").read_bytes()
    refused(pickle.dumps(torch.ones(3)), "is not a file of hemm_torch")
    refused(data, "holds public keys, not a spec", kind="spec")
    with pytest.raises(hemm.HemmError, match="no kind 'secret'"):
        from_bytes(data, kind="secret")
    refused(replace(Parts.of(to_bytes([1])), version=container.VERSION + 1), "newer format .* Upgrade")


def test_a_tensor_needs_its_own_keys():
    data = to_bytes(general_client().encrypt(torch.ones(2)))
    refused(data, "Pass those public keys")
    refused(data, "belongs to other keys", general_client(depth=1).public_keys)
    with pytest.raises(hemm.HemmError, match="keys is a str"):
        from_bytes(data, "keys.hemm")
    with pytest.raises(hemm.HemmError, match="different keys"):
        to_bytes([general_client().encrypt(torch.ones(2)), general_client(depth=1).encrypt(torch.ones(2))])


def test_what_cannot_be_saved():
    cycle = []
    cycle.append(cycle)
    model = hemm.convert(nn.Linear(2, 2), torch.rand(1, 2), security=None)
    model.weight.data += 1
    cases = [(nn.ReLU(), "ReLU cannot"), (cycle, "holds itself"), ({(1, 2): 3}, "key"), (model, "have changed")]
    for obj, cause in cases:
        with pytest.raises(hemm.HemmError, match=cause):
            to_bytes(obj)


def test_a_small_file_cannot_claim_much_memory():
    preamble = to_bytes([])[:20]
    length, checksum = struct.pack("<Q", 2**50), zlib.crc32(preamble)
    refused(preamble + struct.pack("<I", checksum) + length + struct.pack("<I", zlib.crc32(length, checksum)), "trunc")

    client = general_client()
    tensor = Parts.of(to_bytes(client.encrypt(torch.ones(2, 2))))
    tensor.document["value"]["encrypted"]["index"].update(shape=[2**20, 2**20], strides=[0, 0])
    refused(tensor, "far more than it holds", client)

    plain = Parts.of(to_bytes([torch.zeros(2**18)]))
    plain.document["value"] *= 99
    refused(plain, "far more than it holds")

    keys = Parts.of(to_bytes(client.public_keys))
    keys.lists[-1] = keys.lists[-1][:1]
    refused(keys, "too short for its keys")

    spec = Parts.of((FOLDER / "blas-precomputed.model").read_bytes())
    spec.kind, spec.document = "spec", spec.document["spec"]
    spec.document["parameters"]["families"] += [2**20] * 60
    spec.document["parameters"]["keys"] = []
    spec.document["parameters"].update(ring_degree=2**15, base=[786433])
    refused(spec, "over 64 GiB")


def test_a_file_cannot_vouch_for_its_own_security():
    spec = hemm.load(FOLDER / "masked.spec")
    with pytest.raises(hemm.HemmError, match="below 128-bit security"):
        hemm.Client(spec)


@pytest.mark.parametrize(
    "operator",
    ["aten.from_file.default", "aten._print.default", "aten.add.__class__", "prims.add.default", "os.system"],
)
def test_a_model_may_apply_only_listed_operators(operator):
    model = Parts.of((FOLDER / "masked.model").read_bytes())
    model.document["interface"]["tape"]["calls"][0][0] = operator
    refused(model, "which a file may not do")


def test_an_unlisted_operator_is_refused_on_saving():
    x = torch.rand(2, 3) + 1
    model = hemm.convert(lambda x, y: x * y.digamma(), (x, hemm.plain(x)), security=None)
    with pytest.raises(hemm.HemmError, match=r"aten\.digamma\.default"):
        to_bytes(model)


def test_a_model_whose_algorithms_have_changed_is_refused():
    model = Parts.of((FOLDER / "masked.model").read_bytes())
    model.document["computation"]["packings"][0]["rotations"].append(99)
    refused(model, "rotate otherwise")
    a = torch.rand(3, 3)
    product = Parts.of(to_bytes(hemm.convert(torch.matmul, (a, a), algorithm="smmhe", security=None)))
    product.document["programs"][0]["operations"][0]["kernel"]["rotations"].append(99)
    refused(product, "rotate otherwise")


def test_keys_that_claim_a_models_fingerprint_cannot_spoil_it_for_others():
    net, x = nn.Linear(4, 4), torch.rand(1, 4)
    model, client = small(net, x, algorithm="diagonal")
    impostor = replace(model.spec, parameters=replace(model.spec.parameters, scale_bits=20))
    vars(impostor)["fingerprint"] = model.spec.fingerprint
    other = hemm.Client(impostor, insecure=True)
    with pytest.raises(hemm.HemmError, match="claims to be encrypted for this model"):
        model(again(other.encrypt(x), again(other.public_keys)))
    assert_matches(client.decrypt(model(client.encrypt(x))), net(x))


def test_keys_that_claim_anothers_id_cannot_spoil_what_is_prepared_for_it():
    net, x = nn.Linear(4, 4), torch.rand(2, 4)
    model, client = small(net, x, algorithm="blas-precomputed")
    keys = Parts.of(to_bytes(hemm.Client(model.spec, insecure=True).public_keys))
    keys.document["keys"]["id"] = client.public_keys.evaluator.key_id
    held = from_bytes(bytes(keys))
    model(again(client.encrypt(x), held))
    assert_matches(client.decrypt(model(client.encrypt(x))), net(x))


def test_inputs_in_different_packings_do_not_mix():
    layer, x = nn.Linear(8, 8), torch.rand(1, 8)
    model, client = small(lambda a, b: layer(a) + b, (x, x), batch_sizes=[1, 512])
    first, second = model.spec.packings
    other = replace(model.spec, packings=(first, replace(second, seconds=0.0)))
    vars(other)["fingerprint"] = model.spec.fingerprint
    with pytest.raises(hemm.HemmError, match="different packings"):
        model(again((client.encrypt(x, x)[0], client._with_spec(other).encrypt(x, x)[1]), client))


def test_seal_is_not_shown_a_size_that_it_would_trust(monkeypatch):
    client = general_client("tenseal", depth=1)
    backend, (x,) = client.public_keys.evaluator.backend, client.encrypt(torch.ones(2)).store.ciphertexts.items
    limbs, (residues,) = x.coeff_modulus_size(), files.residues([x])
    item = files.framed_ciphertext(x.parms_id(), residues)
    monkeypatch.setattr(files, "read", lambda context, kind, items: shown.update(items) or [])
    shown = set()
    for position in range(len(item) - residues.nbytes):
        try:
            backend.read_ciphertexts([item[:position] + bytes([item[position] ^ 0x10]) + item[position + 1 :]], limbs)
        except hemm.HemmError:
            continue
    # The minor version and the reserved bytes may differ, and are put right.
    assert shown == {item}


@needs_openfhe
def test_openfhe_is_shown_no_bytes_but_residues_that_differ_from_its_own():
    client = general_client("openfhe", depth=1)
    evaluator, x = client.public_keys.evaluator, client.encrypt(torch.ones(2))
    validator, item, limbs = evaluator.backend._validator, x.ciphertext_bytes(0), len(client.spec.parameters.chain)
    tag = item.index(evaluator.keys.tag.encode())
    passed = []
    for position in [*range(tag), *range(tag + 32, tag + 72), *range(len(item) - 76, len(item))]:
        try:
            validator.ciphertext(item[:position] + bytes([item[position] ^ 1]) + item[position + 1 :], limbs)
            passed.append(len(item) - position)
        except ValueError:
            continue
    # The scaling factors, which it does not read.
    assert passed == list(range(32, 16, -1))
