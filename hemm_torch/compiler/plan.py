"""The plan as users read it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hemm_torch.compiler.ranges import Interval
from hemm_torch.core.counts import Counts
from hemm_torch.core.parameters import BootstrapParameters, Parameters

COUNT_COLUMNS = {"rot": "rotations", "mul": "multiplications", "plain mul": "plain_multiplications"}


@dataclass(frozen=True)
class Step:
    """One operation, on one block of rows."""

    name: str
    folded: tuple[str, ...]
    """The layers that were folded into it."""
    shape: tuple[int, ...]
    """The features of a row, before and after; or for a product of two inputs, how many there are, n, m and p."""
    algorithm: str | None
    degree: int | None
    layout: str
    levels: tuple[int, int]
    counts: Counts
    seconds: float
    range: Interval
    """Of its input for a polynomial, of its result otherwise."""
    proved: bool

    @property
    def bootstraps(self) -> bool:
        """Then it has the name of the layer whose result it takes."""
        return self.levels[1] > self.levels[0]

    def cells(self) -> list[str]:
        return [
            f"bootstrap of {self.name}" if self.bootstraps else " + ".join((self.name, *self.folded)),
            ("{} → {}" if len(self.shape) == 2 else "{} × ({}, {}, {})").format(*self.shape),
            self.algorithm or (f"(degree {self.degree})" if self.degree else "-"),
            self.layout,
            "{} → {}".format(*self.levels),
            *(f"{self.counts[name]:,}" for name in COUNT_COLUMNS.values()),
            duration(self.seconds),
            f"{self.range} {'proved' if self.proved else 'calibrated'}",
        ]


_HEADER = ["layer", "shape", "algorithm", "layout", "levels", *COUNT_COLUMNS, "time", "range"]


@dataclass(frozen=True)
class Schedule:
    """The steps for one packing."""

    lanes: int
    steps: list[Step]
    client_seconds: float
    bytes_up: int
    bytes_down: int

    def __str__(self) -> str:
        rows = f"up to {self.lanes:,} rows" if self.lanes > 1 else "1 row"
        server = sum(step.seconds for step in self.steps)
        return (
            f"For each block of {rows} (layout: ciphertexts × [rows × features])\n"
            f"{table([_HEADER, *(step.cells() for step in self.steps)])}\n"
            f"Predicted: server {duration(server)}, client {duration(self.client_seconds)}. "
            f"Ciphertexts: {size(self.bytes_up)} up, {size(self.bytes_down)} down."
        )


@dataclass(frozen=True)
class Quantization:
    bits: int
    error: float
    """The largest on the calibration inputs, relative to the largest output."""


@dataclass(frozen=True, repr=False)
class Plan:
    backend: str
    parameters: Parameters
    schedules: list[Schedule]
    """One for each packing. `encrypt` picks by the size of the batch."""
    rotation_keys: int
    key_bytes: int
    quantization: Quantization | None = None
    """Of a float model under an additive scheme."""
    peak_bytes: int | None = None
    """The server's predicted memory for one block and one client, if the model runs on slots."""

    @property
    def steps(self) -> list[Step]:
        """The steps for the first of `batch_sizes`."""
        return self.schedules[0].steps

    def __repr__(self) -> str:
        parameters = self.parameters
        protection = f"{parameters.security}-bit security" if parameters.security else "INSECURE"
        protection = "NOT ENCRYPTED" if self.backend == "simulate" else protection
        exact = parameters.scheme != "ckks"
        encoding = f"exact up to ±{parameters.capacity:.3g}" if exact else f"scale 2^{parameters.scale_bits}"
        summary = (
            f"{parameters.scheme.upper()} on {self.backend}, {protection}: "
            f"ring degree {parameters.ring_degree}, {parameters.modulus_bits}-bit modulus, depth {parameters.depth}, "
            f"{encoding}.\n"
            f"Public keys: {size(self.key_bytes)}, with {self.rotation_keys} rotation keys."
        )
        if self.peak_bytes:
            summary += f" Peak memory: {size(self.peak_bytes)}."
        if isinstance(parameters, BootstrapParameters):
            summary += (
                f"\nBootstraps: {sum(step.bootstraps for step in self.steps)}, of {parameters.period:,} slots, "
                f"from level {parameters.entry_level} to {parameters.exit_level}, at grade {parameters.grade}."
            )
        return "\n\n".join([*map(str, self.schedules), summary])


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    )


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"


def size(count: int) -> str:
    if count < 1e3:
        return f"{count} B"
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e3:.0f} kB" if count < 1e6 else f"{count / 1e6:.1f} MB"
