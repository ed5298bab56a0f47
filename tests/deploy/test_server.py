"""The server's limits, its key store, and what it survives."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import httpx
import pytest
import torch

import hemm_torch as hemm
from hemm_torch.deploy.files import to_bytes
from hemm_torch.deploy.http import bodies, key_store
from tests.deploy.support import Wire, linear, needs_signals, path_of, wait_until
from tests.support import assert_matches


@contextmanager
def served(**options):
    """Gives a wire, and a client whose keys are on the server. That client must be served before and after."""
    net, x, model = linear()
    with hemm.serving(model, **options) as url:
        wire, client = Wire(url), hemm.Client(model.spec)
        wire.upload(client.public_keys).raise_for_status()
        assert_matches(wire.result(client, x[:1]), net(x[:1]))
        yield wire, client
        wire.wait_for_queue(0)
        assert_matches(wire.result(client, x[:1]), net(x[:1]))


def assert_refused(answer, status, text):
    assert (answer.status_code, text in answer.json()["detail"]) == (status, True), answer.text


def test_bad_requests_harm_nobody(tmp_path):
    _, x, model = linear()
    with served(key_directory=tmp_path) as (wire, client):
        keys, good, other = client.public_keys, to_bytes(client.encrypt(x)), hemm.Client(model.spec)
        for body, text in [
            (b"", "is empty"),
            (b"<html>" * 9, "not a file of hemm_torch"),
            (good[:-9], "truncated"),
            (good[:-99] + bytes([good[-99] ^ 1]) + good[-98:], "corrupt"),
            (keys, "holds public keys"),
            (x, "not encrypted"),
            (other.encrypt(x), "belongs to other keys"),
            (client.encrypt(x)[:, :2], "was not encrypted as this input"),
            ({"\ud800": client.encrypt(x)}, "not numeric"),
        ]:
            assert_refused(wire.run(keys, body), 400, text)
        assert_refused(wire.run(keys, good, layer="0"), 400, "no layer '0'")
        assert_refused(wire.run(other.public_keys, good), 404, "does not have these keys")
        assert_refused(wire.upload(good[:999]), 400, "holds tensors")
        assert_refused(wire.upload(to_bytes(keys)[:-1]), 400, "truncated")
        simulated = hemm.Client(model.spec, backend="simulate", insecure=True)
        assert_refused(wire.upload(simulated.public_keys), 400, "simulate backend")
        assert_refused(wire.upload(hemm.Client(depth=0, bound=1.0).public_keys), 400, "for another model")
        assert_refused(wire.http.put("/v1/keys/..%5C..%5Cx", content=to_bytes(keys)), 400, "SHA-256")
        assert_refused(wire.http.put(path_of(keys), content=iter([b"chunked"])), 411, "Content-Length")
        wire.wait_for_queue(0)
        assert sorted(path.suffix for path in tmp_path.iterdir()) == ["", ".keys"]


def test_no_client_replaces_the_keys_of_another():
    with served() as (wire, client):
        other = hemm.Client(client.spec).public_keys
        forged = replace(other, evaluator=replace(other.evaluator, key_id=client.public_keys.evaluator.key_id))
        assert wire.upload(forged).status_code == 204
        assert_refused(wire.http.put(path_of(client.public_keys), content=to_bytes(forged)), 400, "SHA-256")


def test_limits_are_enforced_before_the_body_arrives():
    _, x, _ = linear()
    with served(max_request_bytes=500_000, max_queued=2) as (wire, client):
        keys = path_of(client.public_keys)
        for method, path in [("PUT", keys), ("POST", f"{keys}/run")]:
            with wire.unfinished(method, path, 10**12) as answer:
                assert answer()[0] == 413
        with pytest.raises(hemm.HemmError, match=r"limit of .* is 500,000\. Send a smaller batch"):
            hemm.connect(wire.url, client=client)(x.repeat(2000, 1))
        with wire.unfinished("PUT", keys, 9), wire.unfinished("POST", f"{keys}/run", 9):
            wire.wait_for_queue(2)
            with wire.unfinished("POST", f"{keys}/run", 9) as answer:
                assert answer() == (503, "The server has its limit of 2 requests. Try again later.")
            with pytest.raises(hemm.HemmError, match="answered 503"):
                hemm.connect(wire.url, client=client, retry_seconds=0.05)(x[:1])


def test_a_stalled_request_loses_its_place(monkeypatch):
    with served(max_queued=1) as (wire, client), monkeypatch.context() as patch:
        wire.wait_for_queue(0)
        patch.setattr(bodies, "STALL_SECONDS", 0.05)
        with wire.unfinished("PUT", path_of(client.public_keys), 9) as answer:
            assert answer()[0] == 408


@needs_signals
def test_health_answers_while_the_worker_cannot_and_a_crash_costs_one_request():
    _, x, _ = linear()
    others = set(multiprocessing.active_children())
    with served() as (wire, client), ThreadPoolExecutor(1) as thread:
        (worker,) = set(multiprocessing.active_children()) - others
        os.kill(worker.pid, signal.SIGSTOP)
        try:
            with pytest.raises(hemm.HemmError, match="did not answer in time"):
                hemm.connect(wire.url, client=client, timeout=1)(x)
            waiting = thread.submit(wire.run, client.public_keys, client.encrypt(x))
            wire.wait_for_queue(2)
        finally:
            worker.kill()
        assert waiting.result().status_code == 200


def test_the_least_recently_used_keys_are_evicted_and_their_client_carries_on(tmp_path):
    net, x, model = linear()
    size = len(to_bytes(hemm.Client(model.spec).public_keys))
    with hemm.serving(model, key_directory=tmp_path, max_key_store_bytes=2 * size, max_key_memory_bytes=1) as url:
        wire, remotes = Wire(url), [hemm.connect(url) for _ in range(3)]
        for turn, kept in [(0, [0]), (1, [0, 1]), (0, [0, 1]), (2, [0, 2]), (1, [1, 2])]:
            assert_matches(remotes[turn](x[:1]), net(x[:1]))
            assert [i for i, remote in enumerate(remotes) if wire.has(remote.client.public_keys)] == kept
            assert len(list(tmp_path.glob("*.keys"))) == len(kept)
        for path in tmp_path.glob("*.keys"):
            path.write_bytes(b"damaged")
        assert_matches(remotes[2](x[:1]), net(x[:1]))
        with ThreadPoolExecutor(3) as threads:
            results = threads.map(lambda i: remotes[i % 3](x[i][None]), range(8))
            assert_matches(torch.cat(list(results)), net(x))


def test_the_store_spares_keys_in_use_new_keys_and_foreign_files(tmp_path):
    def add(store, digest):
        (path := store.scratch()).write_bytes(b"keys")
        return store.add(digest, path)

    a, b = "a" * 64, "b" * 64
    for name in ("mine.keys", "abandoned.hemm-request"):
        (tmp_path / name).touch()
    with key_store.opened_store(tmp_path, 4) as store:
        assert add(store, a)
        assert not add(store, b)
        with store.using(a):
            assert not add(store, b)
        assert add(store, b)
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == [f"{b}.keys", "mine.keys"]


def test_a_client_uploads_its_keys_again_to_a_server_that_forgot_them():
    net, x, model = linear()
    with hemm.serving(model) as url:
        remote, impatient = hemm.connect(url), hemm.connect(url, retry_seconds=0)
        remote(x)
    with pytest.raises(hemm.HemmError, match="cannot be reached"):
        impatient(x)
    with hemm.serving(model, port=httpx.URL(url).port):
        assert_matches(remote(x), net(x))
    with hemm.serving(linear(5)[2], port=httpx.URL(url).port), pytest.raises(hemm.HemmError, match="answered 400"):
        remote(x)


SCRIPT = """
import sys, hemm_torch as hemm
assert "fastapi" not in sys.modules
hemm.serve(hemm.load(sys.argv[1]), port=0, key_directory=sys.argv[2])
"""


@needs_signals
def test_keys_and_a_waiting_call_outlast_a_killed_server(tmp_path):
    net, x, model = linear()
    hemm.save(model, tmp_path / "model")
    command = [sys.executable, "-c", SCRIPT, tmp_path / "model", folder := tmp_path / "keys"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(1) as thread:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving on")).split()[-1]
            remote = hemm.connect(url)
            remote(x)
        finally:
            process.kill()
        process.stderr.read()  # It ends once the worker has gone too.
        (stored,) = folder.glob("*.keys")
        before, waiting = stored.stat().st_ino, thread.submit(remote, x)
        with hemm.serving(model, port=httpx.URL(url).port, key_directory=folder):
            assert_matches(waiting.result(), net(x))
        assert stored.stat().st_ino == before


@needs_signals
def test_sigterm_stops_the_server_and_its_worker():
    others, handler = set(multiprocessing.active_children()), signal.getsignal(signal.SIGTERM)
    hemm.serve(linear()[2], port=0, ready=lambda _: signal.raise_signal(signal.SIGTERM))
    wait_until(lambda: set(multiprocessing.active_children()) <= others)
    assert signal.getsignal(signal.SIGTERM) is handler


def test_a_server_that_cannot_start_says_why(tmp_path):
    net, _, model = linear()
    (tmp_path / "text").write_text("not a certificate")
    with hemm.serving(model, key_directory=tmp_path) as url:
        assert url.startswith("http://127.0.0.1:")
        for options, message in [
            ({"port": httpx.URL(url).port}, "cannot listen"),
            ({"port": 2**16}, "port is"),
            ({"key_directory": tmp_path}, "Another server"),
            ({"key_directory": tmp_path / "text"}, "cannot hold keys"),
            ({"certificate": tmp_path / "text"}, "cannot be used"),
            ({"private_key": tmp_path / "text"}, "without its certificate"),
            ({"token": ""}, "not empty"),
            ({"max_queued": 0}, "max_queued"),
            ({"queue": 1}, "no options"),
        ]:
            with pytest.raises(hemm.HemmError, match=message), hemm.serving(model, **options):
                pass
    with pytest.raises(hemm.HemmError, match="cannot be served"):
        hemm.serve(net)
