"""Ctrl-C stops the native kernels in the middle of a call."""

import _thread
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn

import hemm_torch as hemm
from hemm_torch.backends.coefficients.basis import Basis
from tests.support import assert_matches


@pytest.fixture(autouse=True)
def _ctrl_c():
    """A process in the background starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_a_kernel_stops_before_its_last_row_and_works_again_afterwards():
    (kernel,) = (basis := Basis(4096, (40961,))).kernels
    ones, rows = np.ones((1, 4096)), np.full((2000, 4096), np.nan)
    terms = np.broadcast_to(ones, (1000, 4096))

    def interrupt():
        while np.isnan(rows[0, 0]):
            pass
        _thread.interrupt_main()

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        kernel.convolve(rows, terms, terms)
    assert np.isnan(rows).any()
    assert np.array_equal(basis.transformed(basis.transformed(ones), inverse=True), ones)


def test_a_model_is_right_after_an_interrupted_call():
    def interrupt(step):
        raise KeyboardInterrupt

    net, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)), torch.rand(20, 8)
    model = hemm.convert(net, x, security=None)
    client = hemm.Client(model.spec, insecure=True)
    with pytest.raises(KeyboardInterrupt):
        model(request := client.encrypt(x), progress=interrupt)
    assert_matches(client.decrypt(model(request)), net(x), 0.02)


def test_a_native_model_never_imports_tenseal():
    script = (
        "import sys, torch, hemm_torch as hemm; x = torch.rand(1, 2); model = hemm.convert(torch.nn.Linear(2, 2), x); "
        "model(hemm.Client(model.spec).encrypt(x)); sys.exit('tenseal' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
