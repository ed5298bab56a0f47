"""Measure one product on the default curve, with its peak memory. Arguments: SHAPE BITS RESULT."""

import sys
from pathlib import Path

from experiments.additive_tables.jobs import Job
from experiments.measurement import measure
from experiments.products import Shape


def main(shape: str, bits: str, result: str) -> None:
    job = Job(Shape.parse(shape), int(bits))
    measure(job.convert().with_keys(), job.weights.matmul, [job.inputs] * 2).save(Path(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
