"""What each side bootstraps."""

from pathlib import Path

import torch

from experiments.measurement import Pipeline, measure

RING_DEGREE = 65536
SLOTS = RING_DEGREE // 2
_CALLS = 4


def measure_into(result: str, pipeline: Pipeline, ciphertexts: int = 1) -> None:
    """Every slot is uniform in [−1, 1], and has to come back unchanged."""
    generator = torch.Generator().manual_seed(0)
    batches = 2 * torch.rand(_CALLS, ciphertexts, SLOTS, dtype=torch.float64, generator=generator) - 1
    measure(pipeline, torch.clone, list(batches)).save(Path(result))
