"""Tables 1, 2 and 6, which count operations and encrypt nothing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from statistics import fmean, stdev

from experiments.additive_tables.jobs import ALGORITHMS, random_matrix
from experiments.paper_tables.published import Row, published
from hemm_torch.core.sparse import Matrix
from hemm_torch.kernels.matmul.additive.cussen import Compression, compressions
from hemm_torch.kernels.matmul.registry import registered
from hemm_torch.layouts.tiling import Tiling

PUBLISHED_ROUNDS = 4
SAMPLES = 200


@dataclass(frozen=True)
class Count:
    published: int
    samples: list[int]

    @property
    def met(self) -> bool:
        """The paper rounds its means, and ours may be off by three standard errors."""
        return fmean(self.samples) <= self.published + 0.5 + 3 * stdev(self.samples) / math.sqrt(len(self.samples))


@cache
def _compressed(n: int, bits: int) -> list[Compression]:
    vectors = random_matrix(SAMPLES, n, bits).tolist()
    return [list(islice(compressions(vector), PUBLISHED_ROUNDS))[-1] for vector in vectors]


def vector_counts(kind: str) -> dict[tuple[int, int], Count]:
    """The "multiplications" or "additions" of a vector times a scalar, by its bits and its length."""
    counts = {}
    for row in published("vectors", __file__):
        bits, n = int(row["bits"]), int(row["n"])
        samples = [x.additions if kind == "additions" else len(x.rounds[-1]) for x in _compressed(n, bits)]
        counts[bits, n] = Count(int(row[kind]), samples)
    return counts


def vector_table(kind: str) -> list[Row]:
    rows: dict[int, Row] = {}
    for (bits, n), count in vector_counts(kind).items():
        rows.setdefault(n, {"n": str(n)})[f"{bits} bits"] = f"{fmean(count.samples):.1f} ({count.published})"
    return list(rows.values())


def point_operations(largest: int) -> Iterator[Row]:
    for row in published("matrices", __file__):
        bits, n = int(row["bits"]), int(row["n"])
        if n <= largest:
            weights, tiling = Matrix.from_dense(random_matrix(n, n, bits).double().numpy()), Tiling(1, 1, n)
            cells = {"Bits": str(bits), "n": str(n)}
            for method, name in ALGORITHMS.items():
                algorithm = registered()[name](tiling, tiling, weights, n)
                points = 2 * algorithm.runs * algorithm.circuit.operations  # a ciphertext has two
                cells[name] = f"{points:,} ({int(row[f'{method}_points']):,})"
            yield cells
