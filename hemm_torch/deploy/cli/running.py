"""The `run` command, which runs a model on a file of encrypted inputs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from time import perf_counter

from hemm_torch.core import HemmError
from hemm_torch.core.progress import progress
from hemm_torch.deploy.cli import places
from hemm_torch.deploy.cli.command import Command, Report
from hemm_torch.model.module import EncryptedModel
from hemm_torch.model.plan import Step
from hemm_torch.model.spec import Origin
from hemm_torch.tensor import encrypted_in


def _arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=places.MODEL_HELP)
    add("input", type=Path, metavar="INPUT", help="what `encrypt` wrote")
    add("--keys", type=Path, required=True, metavar="FILE", help="the client's public keys")
    add("-o", "--output", type=Path, required=True, metavar="FILE")


def _run(arguments: Namespace) -> Report:
    places.check_outputs(arguments.output, inputs=[arguments.model, arguments.input, arguments.keys])
    if not isinstance(model := places.load_model(arguments.model), EncryptedModel):
        raise HemmError(f"{arguments.model} is a hybrid's, which answers layer by layer. Use `hemm-torch serve`.")
    keys = places.load(arguments.keys, "keys")
    if keys.spec.fingerprint != model.spec.fingerprint:
        raise HemmError(f"{arguments.keys} is for another model than {arguments.model}. Make keys from its spec.")
    request = places.load_encrypted(arguments.input, keys)
    # The model checks the claim. Until then it only sizes the bar.
    origin, schedules = encrypted_in(request)[0].origin, dict(enumerate(model.plan.schedules))
    steps = schedules.get(origin.packing if isinstance(origin, Origin) else 0, schedules[0]).steps
    start = perf_counter()
    with progress("Running", sum(map(_share, steps))) as bar:
        result = model(request, progress=lambda step: bar.update(_share(step)))
    return places.saved(result, arguments.output, "Ran", perf_counter() - start)


def _share(step: Step) -> int:
    """Returns a step's predicted time in whole microseconds, so that rounding cannot make the bar overshoot."""
    return 1 + round(step.seconds * 1e6)


RUN = Command("run", "Run a model on encrypted inputs.", _arguments, _run)
