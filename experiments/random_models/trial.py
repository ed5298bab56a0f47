"""Converts one random network, and counts its rows that are right, flagged and wrong."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import hemm_torch as hemm
from experiments.random_models.networks import Network, random_network
from hemm_torch.client.splitting import SplittingCall

CALIBRATION_ROWS = 2000
WRONG = 0.05
"""A row is wrong if it errs by this share of the largest calibrated output, or of its own largest if that is more."""

_ROWS_OF_A_KIND = 4
# The test ring has 512 slots, so the last of these gives each feature a ciphertext of its own.
_BATCH_SIZES = (1, 32, 512)


@dataclass(frozen=True)
class Outcome:
    seed: int
    refusal: str | None = None
    awkward: int = 0
    flagged: int = 0
    wrong: int = 0
    worst_error: float = 0.0
    """That of the rows that came back, relative as in `WRONG`."""
    fresh: int = 0
    fresh_flagged: int = 0


@torch.no_grad()
def run_trial(seed: int, *, fresh_rows: int = 2000, **options: Any) -> Outcome:
    """Sends awkward rows through the client and the server, and fresh ones of the calibration's kind through `emulate`.

    A flagged row would hide the others in its ciphertext, so those are sent again, as `hemm.connect` does.
    """
    network = random_network(seed)
    net, calibration = network.net, network.draw(CALIBRATION_ROWS)
    options = {"batch_sizes": _BATCH_SIZES[seed % len(_BATCH_SIZES)]} | options
    try:
        model = hemm.convert(net, calibration[:1], calibration=calibration, **options)
    except hemm.HemmError as error:
        return Outcome(seed, str(error))
    client, signature = hemm.Client(model.spec, insecure=options.get("security", 128) is None), model.spec.signature
    assert signature is not None
    awkward, fresh = torch.cat(list(_awkward_rows(network, model.spec))), network.draw(fresh_rows)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = SplittingCall(client, signature, model, clips=False)({0: awkward})
    emulated = model.emulate(torch.cat([awkward, fresh]), out_of_range="nan")

    largest, expected = net(calibration).abs().max(), net(torch.cat([awkward, awkward, fresh])).flatten(1)
    errors = (torch.cat([results, emulated]).flatten(1) - expected).abs().amax(1) / expected.abs().amax(1).clamp(
        largest
    )
    flagged = errors.isnan()
    return Outcome(
        seed,
        awkward=len(awkward),
        flagged=int(flagged[: len(awkward)].sum()),
        wrong=int((errors > WRONG).sum()),
        worst_error=float(errors.nan_to_num(0).max()),
        fresh=fresh_rows,
        fresh_flagged=int(flagged[2 * len(awkward) :].sum()),
    )


def _awkward_rows(network: Network, spec: hemm.Spec) -> Iterator[Tensor]:
    """Yields rows that `encrypt` accepts: scaled, constant, sparse, towards and at the corners, and heavy-tailed."""
    (low, high), count = spec.inputs[0].allowed, _ROWS_OF_A_KIND
    shape = (count, *network.shape)

    def for_each_row(values: Tensor) -> Tensor:
        return values.reshape(count, *[1] * len(network.shape))

    corners = torch.where(torch.rand(shape) < 0.5, low, high)
    kinds = [
        network.draw(count) * for_each_row(torch.logspace(-3, -0.3, count)),
        network.draw(count) * for_each_row(torch.linspace(1.5, 3, count)),
        for_each_row(torch.tensor([0, low, high, float(network.draw(1).mean())])).expand(shape),
        network.draw(count) * (torch.rand(shape) < 0.2),
        torch.where(torch.rand(shape) < 0.15, corners, network.draw(count)),
        network.draw(count).lerp(corners, for_each_row(torch.linspace(0.25, 1, count))),
        torch.distributions.Cauchy(0.0, 1.0).sample(shape),
    ]
    return (rows.clamp(low, high) for rows in kinds)
