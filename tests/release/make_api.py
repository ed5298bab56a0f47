"""Writes the snapshot of the released interface: `python -m tests.release.make_api`.

It must run on commit 3b48997, with every extra installed. The tests describe the current code by the same functions.
"""

import argparse
import importlib
import inspect
import json
import re
import runpy
from pathlib import Path
from unittest import mock

SNAPSHOT = Path(__file__).parent / "api.json"
MODULES = ["hemm_torch", "hemm_torch.nn", "hemm_torch.mlflow", "hemm_torch.ray", "hemm_torch.deploy.files"]
# Users get instances of these and never make them, so their constructors are free to change.
RESULTS = {
    *("DistributedModel", "EncryptedModel", "EncryptedTensor", "ErrorReport", "HemmError", "HybridModel", "Plan"),
    *("PublicKeys", "RemoteModel", "RemoteServer", "Spec", "Step", "Traffic"),
}
# The pages name these only as fields of a file.
INTERNAL = {"packings", "signature", "store"}
PROTOCOLS = {"forward", "close", "__call__", "__getitem__", "__iter__", "__len__", "__enter__", "__exit__"}
MARKS = {"POSITIONAL_ONLY": "/", "POSITIONAL_OR_KEYWORD": "", "VAR_POSITIONAL": "*", "KEYWORD_ONLY": ":"}


def parameters_of(function):
    """Gives each as `name=default`, after `/` if positional only, `:` if keyword only, or `*` or `**` if variadic."""
    return [
        MARKS.get(x.kind.name, "**") + x.name + ("" if x.default is x.empty else f"={_shown(x.default)}")
        for x in inspect.signature(function).parameters.values()
        if x.name != "self"
    ]


def _shown(default):
    return default.__name__ if inspect.isroutine(default) or inspect.isclass(default) else repr(default)


def names_in(module, documented):
    """Gives the parameters of each name and of each documented member, or `None` where there are none to keep."""
    names = {}
    for name in module.__all__:
        value = getattr(module, name)
        names[name] = parameters_of(value) if callable(value) and name not in RESULTS else None
        bases = [x for x in getattr(value, "__mro__", ()) if x.__module__.startswith("hemm_torch")]
        for member in sorted({member for base in bases for member in vars(base)}):
            if member in PROTOCOLS or (member in documented and not member.startswith("_")):
                found = getattr(value, member)
                is_method = inspect.isfunction(found) or inspect.ismethod(found)
                names[f"{name}.{member}"] = parameters_of(found) if is_method and member[0] != "_" else None
    return names


class _Parsing(Exception):
    """Stops the command line once it has built its parser."""


def commands():
    """Gives the arguments of each command of `python -m hemm_torch`, by flag or by position."""

    def stop(parser, *_, **__):
        raise _Parsing(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
            runpy.run_module("hemm_torch", run_name="__main__")
    except _Parsing as parsing:
        (choice,) = (x for x in parsing.args[0]._actions if x.nargs == argparse.PARSER)
    return {name: _arguments(parser) for name, parser in choice.choices.items()}


def _arguments(parser):
    positional = [x for x in parser._actions if not x.option_strings]
    flags = {flag: x for x in parser._actions for flag in x.option_strings}
    return {name: _argument(x) for name, x in {**{str(i): x for i, x in enumerate(positional)}, **flags}.items()}


def _argument(action):
    traits = {
        "values": action.nargs,
        "required": (action.required and action.nargs not in ("*", "?")) or None,
        "choices": action.choices and sorted(action.choices),
        "default": None if action.default in (argparse.SUPPRESS, False, [], ()) else action.default,
    }
    return {name: value for name, value in traits.items() if value is not None}


def _lines(groups):
    """Gives JSON with one line for each entry of each group."""
    blocks = (
        f"{json.dumps(title)}: {{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in group.items())
        for title, group in groups.items()
    )
    return "{\n" + "\n},\n".join(blocks) + "\n}\n}\n"


def main():
    root = Path(__file__).parents[2]
    pages = "".join(path.read_text() for path in [root / "README.md", *root.glob("docs/*.md")])
    documented = set(re.findall(r"(?:[.`]|def )(\w+)", pages)) - INTERNAL
    groups = {name: names_in(importlib.import_module(name), documented) for name in MODULES}
    SNAPSHOT.write_text(_lines(groups | {f"hemm-torch {name}": own for name, own in commands().items()}))


if __name__ == "__main__":
    main()
