import logging
import os
import re
import sys
from collections import Counter
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

import hemm_torch as hemm
from hemm_torch.backends.seal import sealapi
from tests.support import REAL_BACKENDS

# MLflow would start its telemetry while the tests are collected.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

EXTRAS = "fastapi|gmpy2|matplotlib|mlflow|mlxtend|phe|PIL|psutil|ray|skimage|tenseal|timm|torchvision|transformers"

if not find_spec("tenseal"):
    sealapi.library = lambda: pytest.skip("TenSEAL is not installed", allow_module_level=True)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Skips a file of tests that imports an extra which this Python lacks."""
    report = yield
    if report.failed and (found := re.search(f"No module named '({EXTRAS})'", report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"{found[1]} is not installed")
    return report


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=[*REAL_BACKENDS, "simulate"])
def backend_name(request):
    return request.param


@pytest.fixture(scope="session")
def _mlflow_uri(tmp_path_factory):
    """One for all tests, since making a store takes seconds."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow') / 'mlflow.db'}"


@pytest.fixture
def mlflow_store(_mlflow_uri, tmp_path, monkeypatch):
    """Points MLflow at a temporary store, and afterwards undoes the global settings that the test has made."""
    monkeypatch.chdir(tmp_path)  # where artifacts go by default
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    environment |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_TRACKING_URI": _mlflow_uri}
    with mock.patch.dict(os.environ, environment, clear=True):
        yield
        if mlflow := sys.modules.get("mlflow"):
            hemm.mlflow.autolog(disable=True)
            mlflow.set_tracking_uri(None)
            mlflow.tracking.fluent._active_experiment_id = None


class _Verifier(logging.Handler):
    def emit(self, record):
        record.args[1].verify()


# The compiler logs its IR after each pass, so every conversion in the tests has all of them verified.
_compiler_log = logging.getLogger("hemm_torch.compiler")
_compiler_log.addHandler(_Verifier())
_compiler_log.setLevel(logging.DEBUG)
_compiler_log.propagate = False


@pytest.fixture
def _own_noise_only(monkeypatch):
    """Keeps OpenFHE's decryption from adding noise, for the tests that measure a ciphertext's own."""
    monkeypatch.setattr("hemm_torch.backends.openfhe.ckks.normal_noise", lambda count: 0)


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count} skipped: {reason.removeprefix('Skipped: ')}")
