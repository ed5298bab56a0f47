"""TenSEAL's binding of Microsoft SEAL, which is imported when one of its names is first used."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    # SEAL has only classes. Other names come from tools that look through all modules.
    if not name[0].isupper():
        raise AttributeError(name)
    globals()[name] = value = getattr(import_module("tenseal.sealapi"), name)
    return value
