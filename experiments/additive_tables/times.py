"""Tables 9 and 10, which time square products on P-256."""

import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property

import torch

import hemm_torch as hemm
from experiments.additive_tables.jobs import ALGORITHMS, INPUT_BITS, AdditiveProduct, Costs
from experiments.harness.bench import Bench
from experiments.harness.long_rows import Figures, RowRunner
from experiments.harness.measurement import WorkFailedError
from experiments.harness.units import duration
from experiments.harness.work import timed
from experiments.paper_tables.published import Row, published
from experiments.works.products import Shape
from hemm_torch.backends.additive.elgamal import ElGamalBackend
from hemm_torch.backends.additive.parameters import ElGamalParameters
from hemm_torch.core import Counts

# For estimates: the seconds of a point operation on two cores, and for each entry, of converting and comparing.
_POINT_SECONDS = 0.35e-6
_WEIGHT_SECONDS = 0.8e-3


@dataclass(frozen=True)
class Square:
    """A row of both tables: one product of two n × n matrices, by each algorithm."""

    n: int
    bits: int

    @property
    def jobs(self) -> dict[str, AdditiveProduct]:
        return {
            method: AdditiveProduct(Shape.cube(self.n), self.bits, name, curve="p256")
            for method, name in ALGORITHMS.items()
        }

    def estimated_seconds(self, row: Row) -> float:
        """From the published counts. Our Strassen's longer ladders take it close to the schoolbook method's."""
        points, values = 1.8 * int(row["schoolbook_points"]) + int(row["cussen_points"]), self.n**2
        parameters = ElGamalParameters(value_bits=self.bits + INPUT_BITS + self.n.bit_length() - 2, curve="p256")
        client = ElGamalBackend(parameters).seconds(Counts(encryptions=values, decryptions=values))
        return 1 + points * _POINT_SECONDS + values * _WEIGHT_SECONDS + client

    def measure(self) -> Figures:
        """Gives the `Costs` of each method. All get the same ciphertexts and must give the same.

        So one decryption checks them all. Its search for logarithms grows with n³ and with the weights' range.
        """
        print(f"Measuring {self}", file=sys.stderr)
        job, models = self.jobs["cussen"], {method: job.convert().model for method, job in self.jobs.items()}
        client = hemm.Client(models["cussen"].spec)
        request, encrypting = timed(client.encrypt, job.inputs)
        answers = {method: timed(model, request) for method, model in models.items()}
        response = answers["cussen"][0]
        result, decrypting = timed(client.decrypt, response)
        distinct = {tuple(map(y.ciphertext_bytes, range(y.ciphertext_count))) for y, _ in answers.values()}
        if len(distinct) > 1 or not torch.equal(result, job.weights @ job.inputs):
            raise WorkFailedError(f"{self} does not match PyTorch under every algorithm")
        price = encrypting + decrypting, request.nbytes, response.nbytes, client.public_keys.nbytes
        return {method: asdict(Costs(seconds, *price)) for method, (_, seconds) in answers.items()}

    def __str__(self) -> str:
        return f"{Shape.cube(self.n)}/{self.bits}-bit"


class AdditiveBench(Bench):
    def __init__(self, runner: RowRunner, largest: int) -> None:
        super().__init__()
        self.runner, self.largest = runner, largest
        self.runs: dict[AdditiveProduct, Costs] = {}

    def on_p256(self, square: Square) -> dict[str, Costs]:
        """Measures it now, whatever the budget, unless the tables have."""
        if square.jobs["cussen"] not in self.runs:
            return self._kept(square, square.measure())
        return {method: self.runs[job] for method, job in square.jobs.items()}

    @cached_property
    def rows(self) -> list[tuple[Row, dict[str, Costs] | str]]:
        """Each published row up to the largest side, with the run of each method or the reason for having none."""
        rows = [row for row in published("matrices", __file__) if int(row["n"]) <= self.largest]
        squares = {Square(int(row["n"]), int(row["bits"])): row for row in rows}
        results = self.runner.run({x: x.estimated_seconds(row) for x, row in squares.items()}, Square.measure)
        return [
            (row, result if isinstance(result := results[square], str) else self._kept(square, result))
            for square, row in squares.items()
        ]

    def _kept(self, square: Square, figures: Figures) -> dict[str, Costs]:
        self.runs |= {job: Costs(**figures[method]) for method, job in square.jobs.items()}
        return self.on_p256(square)


def server_times(bench: AdditiveBench) -> Iterator[Row]:
    for row, runs in bench.rows:
        cells = {"Bits": row["bits"], "n": row["n"]}
        for method, name in ALGORITHMS.items():
            ours = runs if isinstance(runs, str) else duration(runs[method].server_seconds)
            cells[name] = f"{ours} ({row[f'{method}_seconds']} s)"
        yield cells if isinstance(runs, str) else cells | runs["cussen"].price_cells


def speedups(bench: AdditiveBench) -> Iterator[Row]:
    for row, runs in bench.rows:
        cells = {"Bits": row["bits"], "n": row["n"]}
        for method in ("schoolbook", "strassen"):
            ours = (
                runs if isinstance(runs, str) else f"{runs[method].server_seconds / runs['cussen'].server_seconds:.2f}"
            )
            cells[f"Over {ALGORITHMS[method]}"] = f"{ours} ({row[f'over_{method}']})"
        yield cells
