"""Finds the network that `SOURCE:NAME` stands for. This is the one place where a command runs the user's code."""

import ast
import importlib
import inspect
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from hemm_torch.core import HemmError
from hemm_torch.deploy.cli.arrays import read_arrays

_FORMS = "Give file.py:NAME or module:NAME, or NAME(...) with literal arguments to call it."


@contextmanager
def imported_network(target: str, weights: Path | None) -> Iterator[Any]:
    """Yields the network in eval mode. Its folder stays on `sys.path` meanwhile, since a `forward` may import."""
    source, name, call = _parsed(target)
    is_file = source.endswith(".py")
    sys.path.insert(0, folder := str(Path(source).resolve().parent if is_file else Path.cwd()))
    try:
        try:
            scope = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
            first, *rest = name.split(".")
            if first not in scope:
                raise HemmError(f"{source} defines no {first!r}. {_FORMS}")
            found = reduce(getattr, rest, scope[first])
            args, kwargs = call or ((), {})
            network = found(*args, **kwargs) if call or inspect.isclass(found) else found
        except HemmError:
            raise
        except (Exception, SystemExit) as error:
            raise HemmError(
                f"{target} cannot be loaded ({type(error).__name__}: {error}). Add --traceback to see where."
            ) from error
        yield _prepared(network, target, weights, untrained=inspect.isclass(found))
    finally:
        sys.path.remove(folder)


def source_files(target: str) -> list[str]:
    """Returns the file that `target` names, and those of all modules that have been imported, such as its own."""
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if inspect.ismodule(module))
    return [_parsed(target)[0], *(file for file in files if isinstance(file, str))]


def _parsed(target: str) -> tuple[str, str, tuple[list[Any], dict[Any, Any]] | None]:
    # A path may have colons of its own, and so may the arguments.
    source, separator, expression = target.partition(".py:" if ".py:" in target else ":")
    try:
        node, call = ast.parse(expression, mode="eval").body, None
        if isinstance(node, ast.Call):
            call = list(map(ast.literal_eval, node.args)), {x.arg: ast.literal_eval(x.value) for x in node.keywords}
            node = node.func
        if source and all(part.isidentifier() for part in ast.unparse(node).split(".")):
            return source + separator[:-1], ast.unparse(node), call
    except (SyntaxError, TypeError, ValueError):
        pass
    raise HemmError(f"{target!r} does not name a network. {_FORMS}")


def _prepared(network: Any, target: str, weights: Path | None, *, untrained: bool) -> Any:
    if not isinstance(network, nn.Module):
        if inspect.isfunction(network) and not inspect.signature(network).parameters:
            raise HemmError(f"{target} takes no input. If it builds the network, give '{target}()'.")
        if weights:
            raise HemmError(f"{target} is not an nn.Module, so it takes no weights. Leave out --weights.")
        return network
    if weights:
        _load_weights(network, weights, target)
    elif untrained and next(network.parameters(), None) is not None:
        raise HemmError(
            f"{target} is a class, so its weights would be random. Add --weights, or name a trained instance."
        )
    return network.eval()


def _load_weights(network: nn.Module, path: Path, target: str) -> None:
    state = read_arrays(path)
    try:
        if path.suffix.lower() != ".safetensors" or set(state) == set(network.state_dict()):
            network.load_state_dict(state)
        else:  # Of tied weights, a file may hold just one.
            safetensors.torch.load_model(network, path)
    except RuntimeError as error:
        raise HemmError(f"{path} does not fit {target} ({str(error)[:400]}). Give its state_dict.") from error
