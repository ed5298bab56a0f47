"""A server that is told to stop, that loses its folder, or whose clients stall; and what its operator sees."""

import errno
import http.client
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from types import SimpleNamespace

import psutil
import pytest

import hemm_torch as hemm
from hemm_torch.deploy.http import listener
from tests.deploy.support import Wire, linear, needs_signals, path_of, paused, wait_until
from tests.deploy.test_connect import impostor
from tests.support import assert_matches


@contextmanager
def server_process(folder, *flags):
    """Gives the process, a client that has made a call, and the id of the worker's process."""
    hemm.save(linear()[2], folder / "model")
    command = [sys.executable, "-m", "hemm_torch", "serve", folder / "model", "--port", "0", *flags]
    command += ["--key-directory", folder / "keys"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            (remote := hemm.connect(url := process.stdout.readline().split()[-1], retry_seconds=0))(linear()[1])
            family = psutil.Process(process.pid).children(recursive=True)
            (worker,) = (child.pid for child in family if child.ppid() != process.pid)
            yield process, Wire(url), remote, worker
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert [path.suffix for path in (folder / "keys").glob("[!.]*")] == [".keys"]


@needs_signals
def test_sigterm_to_all_its_processes_lets_a_running_call_finish_and_refuses_new_ones(tmp_path):
    net, x, _ = linear()
    with server_process(tmp_path, "--drain-seconds", "100") as (process, wire, remote, worker):
        with paused(worker):
            future = remote.submit(x)
            wait_until(lambda: wire.metric('hemm_queued{state="running"}'))
            os.killpg(process.pid, signal.SIGTERM)
            wait_until(lambda: wire.http.get("/health").status_code == 503)
            with pytest.raises(hemm.HemmError, match=r"503\. The server is shutting down"):
                remote(x)
        assert_matches(future.result(), net(x))


@needs_signals
def test_calls_that_outlast_the_draining_get_503(tmp_path):
    _, x, _ = linear()
    with server_process(tmp_path, "--drain-seconds", "0") as (process, wire, remote, worker), paused(worker):
        future = remote.submit(x)
        with wire.unfinished("PUT", path_of(remote.client.public_keys), 9) as answer:
            wait_until(lambda: wire.metric('hemm_queued{state="running"}') and wire.metric("hemm_queued") == 2)
            process.terminate()
            assert answer() == (503, "The server is shutting down. Try again later.")
        assert "503. The server is shutting down" in str(future.exception())


def test_a_connection_that_stalls_in_its_headers_is_closed(monkeypatch):
    monkeypatch.setattr(listener, "HEADER_SECONDS", 0.5)
    with hemm.serving(linear()[2]) as url:
        for is_used, sent in ((False, b""), (False, b"GET /health HTTP/1.1\r\nHo"), (True, b"GET /")):
            with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
                connection.connect()
                if is_used:
                    connection.request("GET", "/health")
                    assert b"ok" in connection.getresponse().read()
                connection.sock.sendall(sent)
                assert connection.sock.recv(1) == b""


def test_a_key_folder_is_made_again_or_fails_the_health_check(tmp_path, monkeypatch):
    net, x, model = linear()
    with hemm.serving(model, key_directory=(folder := tmp_path / "keys")) as url:
        wire, remote = Wire(url), hemm.connect(url)
        for _ in range(2):
            assert_matches(remote(x), net(x))
            shutil.rmtree(folder)
        assert wire.http.get("/health").json()["status"] == "ok"
        with pytest.raises(hemm.HemmError, match="Another server"), hemm.serving(model, key_directory=folder):
            pass

        def assert_unhealthy(cause):
            health = wire.http.get("/health")
            assert (health.status_code, os.strerror(cause) in health.json()["detail"]) == (503, True)
            with pytest.raises(hemm.HemmError, match=f"507.*{os.strerror(cause)}"):
                remote(x)

        shutil.rmtree(folder)
        folder.touch()
        assert_unhealthy(errno.EEXIST)
        folder.unlink()
        with monkeypatch.context() as patch:
            patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
            assert_unhealthy(errno.ENOSPC)
        assert_matches(remote(x), net(x))


def test_a_gateway_that_times_out_is_named():
    with impostor(b"<html>", 504) as url, pytest.raises(hemm.HemmError, match=r"gateway .* timed out"):
        hemm.connect(url)


def test_metrics_need_the_token_and_hold_nothing_of_a_client():
    _, x, model = linear()
    with hemm.serving(model, token="sesame") as url:
        wire, remote = Wire(url), hemm.connect(url, token="sesame")
        assert wire.http.get("/metrics").status_code == 401
        wire.http.headers["Authorization"] = "Bearer sesame"
        remote(x)
        keys = remote.client.public_keys
        assert wire.run(keys, remote.client.encrypt(x), layer="private").status_code == 400
        assert wire.metric('hemm_call_seconds_count{model="model"}') == 1
        assert [wire.metric(f'hemm_refusals_total{{status="{status}"}}') for status in (400, 401)] == [1, 1]
        assert 0 < wire.metric('hemm_memory_bytes{of="workers"}') < wire.metric('hemm_memory_bytes{of="limit"}')
        text = wire.http.get("/metrics").text
        assert not any(word in text for word in ("private", "sesame", path_of(keys)[-16:], keys.evaluator.key_id[:16]))
