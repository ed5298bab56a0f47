"""Embeddings and one-hot vectors of encrypted whole numbers."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import hemm_torch as hemm
from hemm_torch.client.splitting import SplittingCall
from hemm_torch.compiler.trace import client as traced_client
from hemm_torch.deploy.files import from_bytes, to_bytes
from tests.support import assert_converts, assert_matches, small


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.city, self.head = nn.Embedding(20, 4), nn.Linear(4 + 5 + 3, 2)

    def forward(self, numbers, categories):
        return self.head(torch.cat([numbers, self.city(categories[:, 0]), F.one_hot(categories[:, 1], 5).float()], 1))


def table(rows=12):
    return torch.randn(rows, 3), torch.stack([torch.randint(20, (rows,)), torch.randint(5, (rows,))], 1)


def holds(spec, tensor):
    return tensor.detach().numpy().tobytes()[:16] in to_bytes(spec)


@pytest.mark.parametrize("lookup", ["auto", "server", "client"])
def test_categories_beside_numbers(lookup, backend_name):
    net = Tabular()
    model = assert_converts(net, *table(), lookup=lookup, backend=backend_name)
    assert holds(model.spec, net.city.weight) == (lookup == "client")
    assert not holds(model.spec, net.head.weight)


def test_a_category_that_the_calibration_lacks():
    net = nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 2))
    model, client = small(net, torch.tensor([[3, 4]]))
    ids = torch.arange(20).reshape(10, 2)
    assert_matches(client.decrypt(model(client.encrypt(ids))), net(ids), 2**-8)


def test_categories_in_a_column_of_floats():
    net, (numbers, categories) = Tabular(), table()
    assert_converts(lambda x: net(x[:, :3], x[:, 3:].long()), torch.cat([numbers, categories], 1))


def test_a_table_that_is_indexed():
    rows = torch.randn(7, 2, 3)
    assert_converts(lambda ids: rows[ids].square(), torch.randint(-7, 7, (12, 2)))


@settings(max_examples=8)
@given(st.sampled_from(["sum", "mean", "max"]), st.sampled_from([None, 0]), st.integers(1, 4), st.booleans())
def test_bags(mode, padding, length, on_server):
    torch.manual_seed(0)
    bag, ids = nn.EmbeddingBag(6, 3, mode=mode, padding_idx=padding), torch.randint(6, (14, length))
    assert_converts(bag, ids, tolerance=0.012, lookup="server" if on_server else "client")


def test_a_large_table_goes_to_the_client_with_a_warning(monkeypatch):
    monkeypatch.setattr(traced_client, "MOST_ROWS_ON_THE_SERVER", 19)
    with pytest.warns(UserWarning, match=r"table of city \(20 rows\)"):
        assert_converts(Tabular(), *table())


@pytest.mark.parametrize("lookup", ["server", "client"])
@pytest.mark.parametrize(("column", "wrong"), [(0, 20), (0, -1), (1, 5), (1, -1)])
def test_an_index_outside_its_table_is_named_and_not_quoted(lookup, column, wrong):
    numbers, categories = table()
    _, client = small(Tabular(), (numbers, categories), lookup=lookup)
    categories[7, column] = wrong
    with pytest.raises(hemm.OutOfRange, match="outside the table") as error:
        client.encrypt(numbers, categories)
    assert error.value.rows == [7]


def test_a_fraction_is_no_index():
    numbers, categories = table()
    _, client = small(Tabular(), (numbers, categories))
    with pytest.raises(hemm.HemmError, match="cannot hold"):
        client.encrypt(numbers, categories + 0.5)


def test_every_way_of_calling_takes_the_users_own_inputs():
    net, inputs = Tabular(), table()
    model, client = small(net, inputs)
    split = SplittingCall(client, model.spec.signature, model, clips=False)(model.spec.prepared(inputs, {}))
    for result in (model(*inputs), model.emulate(*inputs), split):
        assert_matches(result, net(*inputs))
    assert_matches(client.decrypt(model(client.public_keys.encrypt(*inputs))), net(*inputs))
    assert hemm.error_report(model, client, *inputs)["head"].total < 2**-10


def test_whole_numbers_without_a_lookup_stay_with_the_server():
    weights = torch.randint(-3, 4, (3, 2))
    model = assert_converts(lambda x: (x + 1) @ weights, torch.randint(5, (4, 3)), scheme="bfv", tolerance=0)
    assert model.spec.preparation is None


def test_specs_with_other_tables_do_not_match():
    ids = torch.arange(12).reshape(6, 2)
    first, second = nn.Embedding(12, 2), nn.Embedding(12, 2)
    second.weight.data = first.weight.flip(0)
    specs = [hemm.convert(x, ids, lookup="client", security=None).spec for x in (first, second)]
    assert specs[0].fingerprint != specs[1].fingerprint


def test_a_spec_cannot_have_a_prepared_value_sent_in_the_clear():
    spec = hemm.convert(Tabular(), table(), security=None).spec
    *kept, last = spec.signature.encrypted
    prying = replace(
        spec,
        signature=replace(spec.signature, encrypted=tuple(kept), plain=(last,)),
        inputs={key: spec.inputs[key] for key in kept},
        packings=tuple(replace(x, layouts={key: x.layouts[key] for key in kept}) for x in spec.packings),
    )
    with pytest.raises(hemm.HemmError, match="other plain inputs"):
        from_bytes(to_bytes(prying))


def test_a_lookup_by_the_servers_own_result():
    rows, x = torch.randn(3, 2), torch.stack([torch.randperm(3) for _ in range(12)]).float()
    assert_converts(lambda x: F.embedding(x.argmax(1), rows), x, tolerance=0.01)


def test_a_table_is_encrypted_with_the_other_weights_or_refused():
    net, inputs = Tabular(), table()
    with pytest.raises(hemm.HemmError, match="table of city in the clear"):
        hemm.convert(net, inputs, encrypt_weights=True, lookup="client")
    model, client = small(net, inputs, encrypt_weights=True)
    assert_matches(client.decrypt(model.encrypt_weights(client.public_keys)(*client.encrypt(*inputs))), net(*inputs))


def test_over_http_and_in_a_hybrid():
    net, inputs = Tabular(), table()
    with hemm.serving(hemm.convert(net, inputs)) as url:
        for out_of_range in ("raise", "nan"):
            with hemm.connect(url, out_of_range=out_of_range) as remote:
                assert_matches(remote(*inputs), net(*inputs))
    assert_matches(hemm.hybrid(net, inputs, layers=["city"])(*inputs), net(*inputs))
