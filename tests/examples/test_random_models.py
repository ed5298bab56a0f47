"""Random models on awkward inputs. `python -m experiments random_models` runs thousands of them."""

import pytest

from experiments.random_models.__main__ import totals
from experiments.random_models.trial import run_trial


@pytest.mark.parametrize(
    ("backend", "seeds"), [("simulate", range(12)), ("simulate", (22, 52, 112)), ("native", (13, 14, 15))]
)
def test_every_row_is_right_or_flagged(backend, seeds):
    run = totals([run_trial(seed, backend=backend, security=None) for seed in seeds])
    assert run["wrong"] == run["refused"] == 0
    assert 0 < run["flagged"] < run["awkward"] / 2
    assert run["fresh_flagged"] <= 0.001 * run["fresh"]
