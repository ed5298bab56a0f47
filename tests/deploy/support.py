"""What the tests of the server share. A server takes only secure parameters, so the models are tiny."""

import hashlib
import http.client
import json
import multiprocessing
import os
import signal
import time
from contextlib import contextmanager, suppress
from functools import cache

import httpx
import pytest
import torch
from torch import nn

import hemm_torch as hemm
from hemm_torch.deploy.files import from_bytes, to_bytes

needs_signals = pytest.mark.skipif(os.name != "posix", reason="It stops and kills processes")


@cache
def linear(features=6):
    """A net, its inputs and its converted model."""
    torch.manual_seed(0)
    net, x = nn.Linear(features, 3), torch.rand(8, features)
    return net, x, hemm.convert(net, x[:1], calibration=x, algorithm="diagonal")


class Wire:
    """A client that speaks the routes itself."""

    def __init__(self, url):
        self.url, self.http = url, httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60)
        self.http.headers["Connection"] = "close"

    def upload(self, keys):
        body = keys if isinstance(keys, bytes) else to_bytes(keys)
        return self.http.put(path_of(body), content=body)

    def has(self, keys):
        return self.http.head(path_of(keys)).status_code == 204

    def run(self, keys, inputs, **query):
        body = inputs if isinstance(inputs, bytes) else to_bytes(inputs)
        return self.http.post(f"{path_of(keys)}/run", content=body, params=query)

    def result(self, client, x):
        answer = self.run(client.public_keys, client.encrypt(x)).raise_for_status()
        return client.decrypt(from_bytes(answer.content, client))

    def metric(self, name):
        lines = self.http.get("/metrics").raise_for_status().text.splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))

    def wait_for_queue(self, length):
        wait_until(lambda: self.http.get("/health").json()["queued"] == length)

    @contextmanager
    def unfinished(self, method, path, length):
        """A request whose body never comes. Gives a function that waits for the status and the detail."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=60)
        try:
            connection.putrequest(method, path)
            connection.putheader("Content-Length", str(length))
            connection.endheaders()
            yield lambda: ((answer := connection.getresponse()).status, json.load(answer)["detail"])
        finally:
            connection.close()


def path_of(keys):
    return "/v1/keys/" + hashlib.sha256(keys if isinstance(keys, bytes) else to_bytes(keys)).hexdigest()


def wait_until(condition):
    """The deadline only keeps a failing test from hanging."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def served_with_worker(model, **options):
    """Gives a wire, and the process of the server's worker."""
    others = set(multiprocessing.active_children())
    with hemm.serving(model, **options) as url:
        (worker,) = set(multiprocessing.active_children()) - others
        yield Wire(url), worker


@contextmanager
def paused(process_id):
    """Makes a worker's call last for as long as a test needs."""
    os.kill(process_id, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(process_id, signal.SIGCONT)
