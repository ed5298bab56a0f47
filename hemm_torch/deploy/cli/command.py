"""What a command is, and what it gives back."""

import json
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Report(NamedTuple):
    text: str
    data: Mapping[str, Any]
    """For `--json`."""

    def as_json(self) -> str:
        return json.dumps(_finite(self.data), allow_nan=False)


class Command(NamedTuple):
    name: str
    summary: str
    add_arguments: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], Report | None]
    """One that goes on after its report passes that to the namespace's `show` instead."""


def _finite(value: Any) -> Any:
    """JSON has no infinity, which an open range can be."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
