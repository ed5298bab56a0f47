"""TenSEAL's binding of Microsoft SEAL, which is imported when one of its names is first used."""

from importlib import import_module
from typing import Any

from hemm_torch.core import HemmError


def library() -> Any:
    try:
        return import_module("tenseal.sealapi")
    except ImportError as error:
        raise HemmError(
            f"This needs TenSEAL, which cannot be imported ({error}). It has wheels up to Python 3.14. Install it "
            "there, or use backend='native' under CKKS."
        ) from error


def __getattr__(name: str) -> Any:
    # SEAL has only classes. Other names come from tools that look through all modules.
    if not name[0].isupper():
        raise AttributeError(name)
    globals()[name] = value = getattr(library(), name)
    return value
