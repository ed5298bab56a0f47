"""Parses the arguments, runs a command, and prints its report or one line of error."""

import os
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import NoReturn

import torch
from tqdm import tqdm

from hemm_torch.core import HemmError
from hemm_torch.deploy.cli import client, info, planning, running, serving
from hemm_torch.deploy.cli.command import Report
from hemm_torch.deploy.cli.messages import one_line, with_flags
from hemm_torch.deploy.cli.options import positive

_COMMANDS = (
    planning.CONVERT,
    planning.PLAN,
    client.KEYGEN,
    client.ENCRYPT,
    running.RUN,
    client.DECRYPT,
    serving.SERVE,
    planning.EXPLAIN,
    info.INFO,
)
_REFUSED, _MISUSED, _INTERRUPTED = 1, 2, 130


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"error: {one_line(message)}. See `{self.prog} --help`.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs `hemm-torch` with these arguments, by default those of the process, and gives its exit status."""
    try:
        options = _parser().parse_args(arguments)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        _run(options)
    except KeyboardInterrupt:
        _say("error", "Interrupted.")
        return _INTERRUPTED
    except BrokenPipeError:  # as under `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _REFUSED
    except Exception as error:
        if options.traceback:
            raise
        unexpected = f"{type(error).__name__}: {error}. Add --traceback to see where."
        _say("error", with_flags(str(error)) if isinstance(error, HemmError) else unexpected)
        return _REFUSED
    return 0


def _run(options: Namespace) -> None:
    if options.threads:
        torch.set_num_threads(options.threads)
    output = sys.stdout

    def show(report: Report) -> None:
        text, encoding = report.as_json() if options.json else report.text, output.encoding or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), file=output, flush=True)

    options.show = show
    # A network's own code may print, and the output must hold the report alone.
    with warnings.catch_warnings(), redirect_stdout(sys.stderr):
        warnings.showwarning = lambda message, *_, **__: _say("warning", with_flags(str(message)))
        if report := options.run(options):
            show(report)


def _say(kind: str, message: str) -> None:
    tqdm.write(f"{kind}: {one_line(message)}", file=sys.stderr)


def _parser() -> ArgumentParser:
    parser = _Parser(prog="hemm-torch", description="PyTorch inference on encrypted data.", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        own = commands.add_parser(command.name, help=command.summary, description=command.summary, allow_abbrev=False)
        own.set_defaults(run=command.run)
        command.add_arguments(own)
        add = own.add_argument_group("every command").add_argument
        add("--json", action="store_true", help="print the report as one JSON object")
        add("--threads", type=positive, metavar="N", help="default: as many as PyTorch uses")
        add("--traceback", action="store_true", help="show where an error arose")
    return parser
