import argparse
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch

from experiments.harness import long_rows
from experiments.harness.bench import Bench, run_apart
from experiments.harness.environments import Environments
from experiments.harness.long_rows import RowRunner, add_row_options
from experiments.harness.measurement import WorkFailedError, measure_in_turns
from experiments.harness.verdicts import compared
from experiments.harness.work import Call, Trial, Work
from experiments.works.products import Product, Shape


@dataclass(frozen=True)
class Shifted(Work):
    """Gives its input back with an error."""

    error: float
    dtype: torch.dtype = torch.float32

    @property
    def labels(self):
        return {"Work": "shifted"}

    @property
    def least_bits(self):
        return 10 if self.dtype.is_floating_point else None

    def prepare(self):
        return Trial(
            lambda x: Call(x + self.error, 1.0), torch.clone, [torch.full((2, 2), 2**20, dtype=self.dtype)] * 2
        )


def test_trials_take_turns_on_their_own_threads_and_the_warm_up_is_left_out():
    order, usual = [], torch.get_num_threads()

    def call(name, x):
        order.append(f"{name}{torch.get_num_threads()}")
        return Call(x, len(order), 0.5)

    trials = [
        Trial(partial(call, name), torch.clone, [torch.ones(4, 2)] * calls) for name, calls in (("a", 3), ("b", 2))
    ]
    a, b = measure_in_turns(list(zip(trials, (1, 2), strict=True)))
    assert order == ["a1", "b2", "a1", "b2", "a1"]
    assert (a.first_server_seconds, a.server_seconds, a.round_trip_seconds, b.server_seconds) == (1, 4, 4.5, 4)
    assert (a.threads, b.threads, a.batch_size, torch.get_num_threads()) == (1, 2, 4, usual)
    with pytest.raises(AssertionError, match="a ratio changes one thing"):
        list(compared("work", a, "peer", b))


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2**12), (torch.float32, torch.nan), (torch.int64, 1)])
def test_a_wrong_result_fails_its_work(dtype, error):
    (right,) = Bench().measure(Shifted(0, dtype), apart=False)
    assert right.precision_bits == (23 if dtype.is_floating_point else None)
    with pytest.raises(WorkFailedError, match="shifted matches PyTorch to only"):
        Bench().measure(Shifted(error, dtype), apart=False)


def test_a_work_is_measured_once_in_a_process_of_its_own():
    bench, work = Bench(), Product(Shape(2, 3, 5), "bicyclic")
    (run,) = bench.measure(work)
    assert run.precision_bits >= 10
    assert run.request_bytes > run.response_bytes > 0
    assert run.notes["plan"].startswith("N = 4096: bicyclic")
    assert bench.measure(work)[0] is run


def test_a_process_that_fails_names_the_cause():
    with pytest.raises(WorkFailedError, match=r"(?s)the job failed:.*No such file"):
        run_apart("the job", partial(os.stat, "absent"))
    with pytest.raises(WorkFailedError, match="the job did not end in time"):
        run_apart("the job", os.getpid, timeout=0)
    with pytest.raises(WorkFailedError, match="make test-openfhe"):
        Bench(Environments(Path("absent"))).measure(Product(Shape.cube(2), backend="openfhe"))


ESTIMATES = {"large/a": 300, "small/a": 10, "middle/b": 40}


@pytest.fixture
def measured(monkeypatch):
    """The jobs in the order that they ran. Each takes twice its estimate."""
    jobs = []
    monkeypatch.setattr(long_rows, "monotonic", lambda: 2 * sum(map(ESTIMATES.get, jobs)))
    return jobs


def noting(measured, fails=None, error=None):
    def measure(job):
        if job == fails:
            raise error
        measured.append(job)
        return {"position": len(measured)}

    return measure


def test_rows_run_from_the_shortest_for_as_long_as_their_estimates_fit(tmp_path, measured):
    results = RowRunner(tmp_path, budget_seconds=360).run(ESTIMATES, noting(measured))
    assert results == {"small/a": {"position": 1}, "middle/b": {"position": 2}, "large/a": "not run; about 5 min"}


def test_a_stopped_run_resumes_after_its_last_row(tmp_path, measured):
    with pytest.raises(KeyboardInterrupt):
        RowRunner(tmp_path).run(ESTIMATES, noting(measured, "large/a", KeyboardInterrupt))
    results = RowRunner(tmp_path, resume=True).run(ESTIMATES, noting(measured))
    assert [figures["position"] for figures in results.values()] == [1, 2, 3]
    RowRunner(tmp_path, only=["small"]).run(ESTIMATES, noting(measured))
    assert measured == ["small/a", "middle/b", "large/a", "small/a"]


def test_a_failed_row_is_not_saved_and_the_others_still_run(tmp_path, measured):
    runner = RowRunner(tmp_path, only=["/a"])
    results = runner.run(ESTIMATES, noting(measured, "small/a", WorkFailedError("wrong")))
    assert results == {"small/a": "failed", "middle/b": "not chosen", "large/a": {"position": 1}}
    assert (runner.failed, [path.name for path in tmp_path.iterdir()]) == (["small/a"], ["large_a.json"])


def test_bad_input_names_its_cause(tmp_path, measured, capsys):
    with pytest.raises(SystemExit, match=r"no row has 'huge' in its name\. They are: large/a; "):
        RowRunner(tmp_path, only=["small", "huge"]).run(ESTIMATES, noting(measured))
    (tmp_path / "small_a.json").write_text("[]")
    with pytest.raises(SystemExit, match=r"small_a\.json is not a saved row"):
        RowRunner(tmp_path, resume=True).run(ESTIMATES, noting(measured))
    add_row_options(parser := argparse.ArgumentParser())
    for budget in ("-1", "nan", "1h"):
        with pytest.raises(SystemExit):
            parser.parse_args([f"--budget={budget}"])
        assert "not a number of minutes" in capsys.readouterr().err
