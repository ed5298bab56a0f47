"""`connect`, on real servers."""

import copy
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import hemm_torch as hemm
from hemm_torch.client.hybrid.server import LayerSpec
from hemm_torch.deploy.files import to_bytes
from tests.deploy.support import Wire, linear
from tests.support import REAL_BACKENDS, assert_matches, general_client, needs_openfhe


@pytest.fixture(scope="module")
def url():
    with hemm.serving(linear()[2]) as url:
        yield url


@pytest.mark.parametrize("backend", [*REAL_BACKENDS, "tenseal+native"])
def test_outputs_keep_their_structure_and_all_travel_at_the_lowest_modulus(backend):
    def function(x, offset, power):
        return {"deep": (x @ weights + offset) ** power, "shallow": (x + x, x @ weights)}

    x, offset, weights = torch.rand(20, 4), torch.rand(20, 2), torch.randn(4, 2)
    example = {"x": x[:2], "offset": hemm.plain(offset[:2]), "power": 2}
    model = hemm.convert(function, example, calibration={"x": x, "offset": offset}, backend=backend)
    with hemm.serving(model) as url, hemm.connect(url) as remote:
        assert_matches(remote(x=x[:3], offset=offset[:3].numpy()), function(x[:3], offset[:3], 2), 2**-9)
        inputs = remote.client.encrypt(x=x[:1], offset=offset[:1])
        assert model(inputs)["shallow"][0].levels_left > 0
        assert [y.levels_left for y in remote.run(inputs)["shallow"]] == [0, 0]


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "bfv", "backend": "tenseal"},
        pytest.param({"scheme": "bfv", "backend": "openfhe"}, marks=needs_openfhe),
        pytest.param({"scheme": "bgv", "backend": "openfhe"}, marks=needs_openfhe),
        {"scheme": "elgamal"},
        {"scheme": "paillier"},
    ],
    ids=lambda options: "-".join(options.values()),
)
def test_the_exact_schemes(options):
    def function(x):
        return (x @ weights) ** 2 if "backend" in options else x @ weights, x + x

    x, weights = torch.tensor([[7, -9]]), torch.tensor([[3], [-5]])
    with hemm.serving(hemm.convert(function, x, **options)) as url:
        remote = hemm.connect(url)
        results = remote.run(remote.client.encrypt(x))
    assert [y.levels_left for y in results] == [0, 0]
    assert_matches(remote.client.decrypt(results), function(x), 0)


def test_a_product_in_a_coefficient_format():
    net, x = nn.Linear(5, 7), torch.randn(9, 5)
    with hemm.serving(hemm.convert(net, x, algorithm="blas-precomputed")) as url:
        assert_matches(hemm.connect(url)(x), net(x), 2**-9)


def test_seal_keys_on_the_native_server(url):
    net, x, _ = linear()
    remote = hemm.connect(url, backend="tenseal")
    assert_matches(remote(x), net(x))
    assert remote.client.public_keys.evaluator.backend.name == "tenseal+native"


def test_encrypted_weights_serve_only_their_owner():
    net, x, _ = linear()
    model = hemm.convert(net, x[:1], calibration=x, encrypt_weights=True)
    owner = hemm.Client(model.spec)
    with hemm.serving(model.encrypt_weights(owner.public_keys)) as url:
        assert_matches(hemm.connect(url, client=owner)(x), net(x))
        with pytest.raises(hemm.HemmError, match="encrypted under other keys"):
            hemm.connect(url)(x)


def test_a_hybrid_needs_no_weights_and_uploads_shared_keys_once(tmp_path):
    names = ["a b&layer=?/#é", "second"]
    net, x = nn.Sequential(), torch.rand(4, 3, 4)
    for name, layer in zip([names[0], "middle", names[1]], [nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)], strict=True):
        net.add_module(name, layer)
    blank = copy.deepcopy(net).requires_grad_(False)
    for parameter in blank.parameters():
        parameter.zero_()
    server_model = hemm.hybrid(net, x, names, algorithm="diagonal").server_model
    with hemm.serving(server_model, key_directory=tmp_path) as url:
        split = hemm.hybrid(blank, x, names, server=(server := hemm.connect(url)))
        assert_matches(split(x[:1, :2]), net(x[:1, :2]))
        assert len(list(tmp_path.glob("*.keys"))) == split.report().key_sets
        with pytest.raises(hemm.HemmError, match=r"Pass it to hemm\.hybrid"):
            server(x)
        with pytest.raises(hemm.HemmError, match="not encrypted"):
            server("second", x)
        with pytest.raises(hemm.HemmError, match="general keys do not serve"):
            hemm.hybrid(blank, x, names, general_client(), server)(x)


def test_clients_and_threads_at_once_on_two_workers_and_a_short_queue():
    net, x, model = linear()
    with hemm.serving(model, workers=2, max_queued=2) as url, ThreadPoolExecutor(6) as threads:
        remotes = [hemm.connect(url) for _ in range(3)]
        results = threads.map(lambda i: remotes[i % 3](x[i % 8][None]), range(24))
        assert_matches(torch.cat(list(results)), net(x).repeat(3, 1))


def test_a_saved_client_finds_its_keys_on_the_server(url, tmp_path):
    net, x, model = linear()
    first = hemm.connect(url)
    first(x)
    first.client.save_secret(tmp_path / "secret")
    client = hemm.Client.load_secret(tmp_path / "secret")
    assert Wire(url).has(client.public_keys)
    assert_matches(hemm.connect(url, client=client)(x), net(x))
    with pytest.raises(hemm.HemmError, match="for another model"):
        hemm.connect(url, client=hemm.Client(linear(5)[2].spec))
    with pytest.raises(hemm.HemmError, match="does not encrypt"):
        hemm.connect(url, client=hemm.Client(model.spec, backend="simulate", insecure=True))


def test_nothing_leaves_unencrypted(url):
    _, x, model = linear()
    remote, simulated = hemm.connect(url), hemm.Client(model.spec, backend="simulate", insecure=True)
    remote.close()  # so a refusal cannot be the server's
    with pytest.raises(hemm.HemmError, match="not encrypted"):
        remote.run(x)
    with pytest.raises(hemm.HemmError, match="does not encrypt"):
        remote.run(simulated.encrypt(x))
    with pytest.raises(hemm.HemmError, match="is closed"):
        remote(x)
    with pytest.raises(hemm.HemmError, match="cannot be pickled"):
        copy.deepcopy(remote)


@pytest.mark.skipif(not shutil.which("openssl"), reason="It makes the certificate")
def test_tls_and_a_token(tmp_path):
    net, x, model = linear()
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    arguments = ["subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *arguments], check=True, capture_output=True)
    with hemm.serving(model, token="sesame", certificate=certificate, private_key=key) as url:
        assert url.startswith("https://127.0.0.1:")
        with hemm.connect(url, token="sesame", certificate=certificate) as remote:
            assert_matches(remote(x), net(x))
        with pytest.raises(hemm.HemmError, match=r"TLS with .* failed"):
            hemm.connect(url, token="sesame")
        with pytest.raises(hemm.HemmError, match="token is missing or wrong"):
            hemm.connect(url, token="Sesame", certificate=certificate)
        wire, keys = Wire(url), remote.client.public_keys
        answers = [wire.http.get("/v1/spec"), wire.upload(keys), wire.run(keys, b""), wire.http.get("/health")]
        assert [answer.status_code for answer in answers] == [401, 401, 401, 200]
        assert not wire.has(keys)


@contextmanager
def impostor(spec, status=200):
    """A server that offers any spec."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            limits = b'{"max_request_bytes": 1, "max_key_bytes": 1, "detail": "a\\u001b[2Jb"}'
            self.wfile.write(spec if self.path == "/v1/spec" else limits)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("options", "message"), [({"security": None}, "below 128-bit"), ({"backend": "simulate"}, "does not encrypt")]
)
def test_both_sides_refuse_an_insecure_spec(options, message):
    model = hemm.convert(nn.Linear(2, 2), torch.rand(1, 2), **options)
    with pytest.raises(hemm.HemmError, match=message):
        hemm.serve(model, port=0)
    for spec in (model.spec, {"layer": LayerSpec(model.spec, False)}):
        with impostor(to_bytes(spec)) as url, pytest.raises(hemm.HemmError, match=message):
            hemm.connect(url)


def test_a_client_trusts_nothing_that_a_server_says():
    spec = linear()[2].spec
    prying = replace(spec, signature=replace(spec.signature, kind="tuple", keys=(0, 1), plain=(1,)))
    with impostor(to_bytes({"0": LayerSpec(prying, False)})) as url, pytest.raises(hemm.HemmError, match="unencrypted"):
        hemm.connect(url)
    with impostor(to_bytes(spec)) as url, pytest.raises(hemm.HemmError, match="below 256-bit"):
        hemm.connect(url, security=256)
    with impostor(b"<html>") as url, pytest.raises(hemm.HemmError, match="not a file of hemm_torch"):
        hemm.connect(url)
    with impostor(b"", 400) as url, pytest.raises(hemm.HemmError, match=r"answered 400\. a \[2Jb"):
        hemm.connect(url)


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        ("{address}", {}, "not like http"),
        ("http://user:password@{address}", {}, "no login"),
        ("http://{address}", {"token": "a\r\nX-Header: b"}, "ASCII text"),
        ("http://{address}", {"security": None}, "not for a network"),
        ("http://{address}", {"certificate": "any.pem"}, "has no TLS"),
        ("https://{address}", {"certificate": "missing.pem"}, "cannot be used"),
        ("https://{address}", {}, "TLS with"),
    ],
)
def test_bad_arguments(url, template, options, message):
    with pytest.raises(hemm.HemmError, match=message):
        hemm.connect(template.format(address=url.removeprefix("http://")), **options)


class Remotely(Dataset):
    def __init__(self, remote, x):
        self.remote, self.x = remote, x

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.remote(self.x[row : row + 1])[0]


def test_forked_workers_each_get_their_own_answers(url):
    net, x, _ = linear()
    x = x.repeat(6, 1)
    with hemm.connect(url, timeout=60) as remote:
        remote(x[:1])
        loader = DataLoader(Remotely(remote, x), batch_size=4, num_workers=2, multiprocessing_context="fork")
        assert_matches(torch.cat(list(loader)), net(x))
        assert_matches(remote(x), net(x))


def test_rows_out_of_range_raise_or_are_nan_or_are_clipped():
    def net(x, factor):
        return {"y": ((x[:, :1] - x[:, 1:]).relu() * factor).T}

    x, factor = torch.randn(300, 1) + 0.1 * torch.randn(300, 2), torch.rand(300, 1)
    model = hemm.convert(net, (x[:8], hemm.plain(factor[:8])), calibration=(x, factor), tolerance=0.03)
    batch, factor = x[:8].clone(), factor[:8]
    batch[2], batch[5] = torch.tensor([2.0, -2.0]), 99
    expected, marked = net(batch, factor)["y"], hemm.plain(factor)
    with hemm.serving(model) as url, hemm.connect(url) as strict:
        for rows, bad in ((batch, 5), (batch[:5], 2)):
            with pytest.raises(hemm.OutOfRange) as caught:
                strict(rows, hemm.plain(factor[: len(rows)]))
            assert bad in caught.value.rows
        with hemm.connect(url, client=strict.client, out_of_range="nan") as remote:
            lenient = remote(batch, marked)["y"]
        with hemm.connect(url, client=strict.client, out_of_range="clip") as remote, pytest.warns(match="row 5"):
            clipped = remote(batch, marked)["y"]
    for result, bad in ((lenient, [2, 5]), (clipped, [2])):
        assert result[0].isnan().nonzero().flatten().tolist() == bad
        assert (result - expected).nan_to_num(0).abs().max() < 0.03
