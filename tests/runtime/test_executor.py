"""A batch of any size runs in bounded memory, or is refused before any work."""

import re

import pytest
import torch

import hemm_torch as hemm
import models
from hemm_torch.model import memory
from hemm_torch.runtime import executor
from tests.support import assert_matches, small


@pytest.mark.parametrize("rows", [513, 1100])
def test_a_large_batch_runs_block_by_block(rows, monkeypatch):
    layer, x, mask = torch.nn.Linear(6, 9), torch.rand(rows, 6), torch.rand(rows, 6)

    def function(x, mask):
        return layer(x * mask).square(), x[:, None] @ mask[:, :, None]

    model, client = small(function, (x[:512], hemm.plain(mask[:512])))
    monkeypatch.setattr(executor, "_BYTES_IN_A_PASS", 1)
    request, steps = client.encrypt(x, mask), []
    assert_matches(client.decrypt(model(*request, progress=steps.append)), function(x, mask))
    schedule = model.plan.schedules[request[0].origin.packing]
    assert steps == schedule.steps * -(-rows // schedule.lanes) != schedule.steps


def test_a_batch_that_cannot_fit_is_refused_with_the_size_that_does(monkeypatch):
    images = torch.rand(1, 1, 28, 28).expand(40_000, -1, -1, -1)
    _, client = small(models.load("cnn"), images[:1])
    monkeypatch.setattr(memory, "machine_bytes", lambda: 2**28)
    with pytest.raises(hemm.HemmError, match=r"40,000 rows take about .* at most [\d,]+ rows") as caught:
        client.encrypt(images)
    fitting = int(re.search(r"at most ([\d,]+)", str(caught.value))[1].replace(",", ""))
    assert len(client.encrypt(images[:fitting])) == fitting >= 512
