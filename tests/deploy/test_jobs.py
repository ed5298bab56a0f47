"""Long calls: they outlive their connections, and stop when nobody waits."""

import concurrent.futures
import secrets
import socket
from functools import cache

import httpx
import pytest
import torch
from torch import nn

import hemm_torch as hemm
from experiments.serving.proxy import proxied
from hemm_torch.deploy.files import from_bytes, to_bytes
from hemm_torch.deploy.http import jobs, protocol, workers
from tests.deploy.support import linear, needs_signals, path_of, paused, served_with_worker, wait_until
from tests.support import assert_matches

pytestmark = needs_signals
CALLS, STOPS, RUNNING = "hemm_call_seconds_count", "hemm_stopped_jobs_total", 'hemm_queued{state="running"}'


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr(protocol, "POLL_SECONDS", 0.05)


@cache
def slow():
    """A model that takes seconds on all of its rows."""
    torch.manual_seed(0)
    layers = [module for _ in range(4) for module in (nn.Linear(32, 32), hemm.nn.EncSquare())]
    net, x = nn.Sequential(*layers), torch.rand(8192, 32)
    return net, x, hemm.convert(net, x[:64], calibration=x, algorithm="diagonal")


def start(wire, client, x, name=None):
    """Sends a call as a job, and returns its name and the first answer."""
    name = name or secrets.token_hex(32)
    body, headers = to_bytes(client.encrypt(x)), {protocol.JOB_HEADER: name}
    return name, wire.http.post(f"{path_of(client.public_keys)}/run", content=body, headers=headers)


def result_of(wire, name):
    while (answer := wire.http.get(f"/v1/jobs/{name}")).status_code == 202:
        pass
    return answer


def ready_client(wire, model):
    wire.upload((client := hemm.Client(model.spec)).public_keys).raise_for_status()
    return client


def test_a_future_shows_its_progress_and_is_cancelled_while_it_runs(monkeypatch):
    net, x, model = slow()
    monkeypatch.setattr(workers, "_GRACE_SECONDS", 60)
    with served_with_worker(model) as (wire, worker), hemm.connect(wire.url) as remote:
        future = remote.submit(x)
        assert isinstance(future, concurrent.futures.Future)
        wait_until(lambda: future.progress > 0)
        assert future.running()
        assert future.cancel()
        with pytest.raises(concurrent.futures.CancelledError):
            future.result()
        following = remote.submit(rows := x[:2].clone())
        rows.zero_()
        assert not concurrent.futures.wait([future, following], 120).not_done
        assert_matches(following.result(), net(x[:2]))
        assert (following.progress, following.cancel()) == (1, False)
        assert (wire.metric(CALLS), wire.metric(STOPS), worker.is_alive()) == (1, 1, True)
        assert isinstance(remote.submit(100 * x[:2]).exception(), hemm.OutOfRange)


def test_a_call_survives_idle_cuts_and_dropped_connections_and_runs_once():
    net, x, model = linear()
    with served_with_worker(model) as (wire, worker), proxied(wire.url, idle_seconds=1) as link:
        remote = hemm.connect(link.url)
        remote(x)
        with paused(worker.pid):
            future = remote.submit(x)
            wait_until(lambda: wire.metric(RUNNING))
            for _ in range(3):
                link.cut_after = link.nbytes[0] + 2000
                wait_until(lambda: link.cut_after == float("inf"))
        assert_matches(future.result(), net(x))
        # This cuts the request itself.
        link.cut_after = link.nbytes[0] + 20_000
        assert_matches(remote(x), net(x))
        assert link.cuts >= 4
        assert wire.metric(CALLS) == 3


def test_one_connection_serves_many_calls_and_their_results_do_not_pile_up(tmp_path):
    _, x, model = linear()
    with served_with_worker(model, key_directory=tmp_path) as (wire, _), proxied(wire.url) as link:
        remote = hemm.connect(link.url)
        for _ in range(5):
            remote(x)
        assert link.connections == 1
        wait_until(lambda: len(list(tmp_path.glob("*.hemm-request"))) == 1)


def test_a_job_is_its_clients_and_runs_once_however_often_it_is_sent():
    net, x, model = linear()
    with served_with_worker(model) as (wire, worker):
        client, other = ready_client(wire, model), ready_client(wire, model)
        with paused(worker.pid):
            name, answer = start(wire, client, x)
            assert (answer.status_code, answer.json()) == (202, {"state": "running", "progress": 0})
            assert start(wire, client, x, name)[1].status_code == 202
            assert start(wire, other, x, name)[1].status_code == 409
            assert start(wire, other, x, "guessable")[1].status_code == 400
            assert wire.http.delete(f"/v1/jobs/{secrets.token_hex(32)}").status_code == 404
        for _ in range(2):
            assert_matches(client.decrypt(from_bytes(result_of(wire, name).content, client)), net(x))
        assert wire.metric(CALLS) == 1
        assert wire.http.delete(f"/v1/jobs/{name}").status_code == 204
        assert result_of(wire, name).status_code == 404


@pytest.mark.parametrize("named", [True, False])
def test_the_job_of_a_client_that_has_gone_gives_way_even_if_its_worker_hangs(named, monkeypatch):
    net, x, model = linear()
    monkeypatch.setattr(jobs, "YIELD_SECONDS", 1)
    monkeypatch.setattr(jobs, "ABANDONED_SECONDS", 1000)
    monkeypatch.setattr(workers, "_GRACE_SECONDS", 0.1)
    with served_with_worker(model) as (wire, worker):
        client = ready_client(wire, model)
        with paused(worker.pid):
            if named:
                start(wire, client, x)
            else:
                body = to_bytes(client.encrypt(x))
                head = (
                    f"POST {path_of(client.public_keys)}/run HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
                )
                with socket.create_connection(("127.0.0.1", httpx.URL(wire.url).port)) as connection:
                    connection.sendall(head.encode() + body)
                    wait_until(lambda: wire.metric(RUNNING))
            assert_matches(wire.result(client, x), net(x))
        assert (wire.metric(CALLS), wire.metric(STOPS)) == (1, 1)


def test_jobs_and_results_expire(monkeypatch, tmp_path):
    _, x, model = linear()
    monkeypatch.setattr(workers, "_GRACE_SECONDS", 0.1)
    with served_with_worker(model, key_directory=tmp_path, max_result_seconds=1, max_job_seconds=2) as (wire, worker):
        remote = hemm.connect(wire.url, client=ready_client(wire, model))
        name, _ = start(wire, remote.client, x)
        wire.wait_for_queue(0)
        wait_until(lambda: not list(tmp_path.glob("*.hemm-request")))
        assert result_of(wire, name).status_code == 404
        with paused(worker.pid), pytest.raises(hemm.HemmError, match="longer than the server's limit of 2 s"):
            remote(x)


def test_an_abandoned_job_stops_with_nobody_behind_it_and_results_keep_to_their_limit(monkeypatch):
    _, x, model = linear()
    monkeypatch.setattr(workers, "_GRACE_SECONDS", 0.1)
    with served_with_worker(model, max_result_bytes=1) as (wire, worker):
        name, _ = start(wire, client := ready_client(wire, model), x)
        assert result_of(wire, name).status_code in (200, 404)
        wait_until(lambda: not wire.metric('hemm_stored_bytes{of="results"}'))
        monkeypatch.setattr(jobs, "ABANDONED_SECONDS", 0.2)
        with paused(worker.pid):
            start(wire, client, x)
            wait_until(lambda: wire.metric(STOPS))


def test_an_upload_goes_on_where_it_was_cut():
    net, x, model = linear()
    with served_with_worker(model) as (wire, _), proxied(wire.url) as link:
        remote = hemm.connect(link.url)
        size, request = len(to_bytes(remote.client.public_keys)), len(to_bytes(remote.client.encrypt(x)))
        link.cut_after = 0.8 * size
        assert_matches(remote(x), net(x))
        assert link.cuts == 1
        assert link.nbytes[0] - request < 1.5 * size
        wrong = wire.http.put(path_of(b"keys"), content=b"ys", headers={protocol.OFFSET_HEADER: "2"})
        assert wrong.status_code == 409
