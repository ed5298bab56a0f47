"""Finds the layers that names and glob patterns stand for, and swaps them."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase

from torch import nn

from hemm_torch.core import HemmError


def select_layers(net: nn.Module, patterns: str | Iterable[str]) -> dict[str, nn.Module]:
    """Returns the outermost modules that match, by name and in the model's order. A shared one has its first name."""
    patterns = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise HemmError("layers takes one or more names from net.named_modules(), or glob patterns of them.")
    modules = {name: module for name, module in net.named_modules(remove_duplicate=False) if name}
    matched = set()
    for pattern in patterns:
        names = [pattern] if pattern in modules else [name for name in modules if fnmatchcase(name, pattern)]
        if not names:
            raise HemmError(
                f"No layer matches {pattern!r}. Give a name from net.named_modules(), such as "
                f"{get_close_matches(pattern, modules, cutoff=0)}."
            )
        matched.update(names)
    outermost: dict[nn.Module, str] = {}
    for name, module in modules.items():
        if name in matched and not any(name.startswith(f"{other}.") for other in matched):
            outermost.setdefault(module, name)
    return {name: module for module, name in outermost.items()}


def replace_layers(net: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    """Replaces each module in `net` in place, everywhere that it is used."""
    for parent in list(net.modules()):
        for name, child in list(parent._modules.items()):
            if child is not None and child in replacements:
                setattr(parent, name, replacements[child])
