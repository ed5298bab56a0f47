"""Measure one product. Arguments: SHAPE ALGORITHM BACKEND SCHEME RESULT; an empty ALGORITHM is the planner's choice.

OpenFHE's environment runs this too, so it needs only the library.
"""

import sys
from pathlib import Path

from experiments.products import Product, Shape


def main(shape: str, algorithm: str, backend: str, scheme: str, result: str) -> None:
    Product(Shape.parse(shape), algorithm or None, backend, scheme).measure().save(Path(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
