"""The description of a subcommand, and the report that it returns."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Report(NamedTuple):
    text: str
    data: Mapping[str, Any]
    """The same facts as `text`, in the form that `--json` prints."""

    def as_json(self) -> str:
        # JSON has no infinity, which an open range can be, so the round trip turns it into null.
        return json.dumps(json.loads(json.dumps(self.data, default=dict), parse_constant=lambda _: None))


class Command(NamedTuple):
    name: str
    summary: str
    add_arguments: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], Report | None]
    """Runs the command. One that keeps running after its report passes it to `arguments.show` and returns `None`."""
