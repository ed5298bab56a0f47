"""Loads and saves the objects that commands work on, in files and in MLflow's store."""

import importlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tqdm.utils import CallbackIOWrapper

from hemm_torch.client.client import Client
from hemm_torch.client.public_keys import PublicKeys
from hemm_torch.core import HemmError, duration, size
from hemm_torch.core.progress import progress
from hemm_torch.deploy import files
from hemm_torch.deploy.cli.command import Report
from hemm_torch.formats.disk import created, require_writable
from hemm_torch.tensor import encrypted_in

MODEL_HELP = "a model file, or an MLflow URI such as models:/name/1"


def load(path: str | Path, kind: str, keys: PublicKeys | Client | None = None) -> Any:
    with progress(f"Reading the {kind}"):
        return files.load(path, keys, kind=kind)


def load_encrypted(path: Path, keys: PublicKeys | Client) -> Any:
    if not encrypted_in(tensors := load(path, "tensors", keys)):
        raise HemmError(f"{path} holds nothing encrypted. Give what `hemm-torch encrypt` or `run` wrote.")
    return tensors


def load_client(path: Path) -> Client:
    with progress("Reading the secret"):
        return Client.load_secret(path)


def load_model(place: str) -> Any:
    if not _in_mlflow(place):
        return load(place, "model")
    with progress("Fetching the model"):
        return _flavor().load_model(place)


def load_spec(place: str) -> Any:
    return _flavor().load_spec(place) if _in_mlflow(place) else load(place, "spec")


def save(obj: Any, path: Path) -> None:
    with progress("Writing", unit="B", unit_scale=True) as bar, created(path) as stream:
        files.write(obj, CallbackIOWrapper(bar.update, stream, "write"))


def saved(obj: Any, path: Path, deed: str, seconds: float) -> Report:
    save(obj, path)
    written = path.stat().st_size
    return Report(
        f"{deed} in {duration(seconds)}, and wrote {path} ({size(written)}).",
        {"output": str(path), "bytes": written, "seconds": seconds},
    )


def check_outputs(*outputs: Path | None, inputs: Iterable[str | Path | None], secret: Path | None = None) -> None:
    """Refuses outputs that cannot be written or that would overwrite an input, before work that may take minutes."""
    named = [Path(path) for path in inputs if path]
    # A folder is a model of MLflow's, all of whose files are read.
    taken = {_identity(file) for path in named for file in (path.iterdir() if _is_mlflow_folder(path) else [path])}
    for path in filter(None, (*outputs, secret)):
        if _identity(path) in taken:
            raise HemmError(
                f"{path} is named twice, or is an input, and would be overwritten. Give each output a path of its own."
            )
        taken.add(_identity(path))
    for path in filter(None, outputs):
        require_writable(path)


def _identity(path: Path) -> object:
    """Returns what is the same for all names of a file, through links or in another letter case."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _in_mlflow(place: str) -> bool:
    return place.startswith(("models:/", "runs:/")) or _is_mlflow_folder(Path(place))


def _is_mlflow_folder(path: Path) -> bool:
    return (path / "MLmodel").is_file()


def _flavor() -> Any:
    """Imports the MLflow flavor only when it is needed, because it needs an extra and takes seconds to import."""
    return importlib.import_module("hemm_torch.deploy.mlflow.flavor")
