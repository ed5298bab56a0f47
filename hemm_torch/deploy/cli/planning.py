"""The commands that need no keys: `convert`, `plan` and `explain`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hemm_torch.client.hybrid.server import ServerModel
from hemm_torch.compiler.convert import convert
from hemm_torch.compiler.explain import explain
from hemm_torch.core import HemmError
from hemm_torch.core.progress import progress
from hemm_torch.deploy.cli import places
from hemm_torch.deploy.cli.command import Command, Report
from hemm_torch.deploy.cli.images import Pixels
from hemm_torch.deploy.cli.inputs import SUFFIXES, Expected, read_inputs
from hemm_torch.deploy.cli.network import imported_network, source_files
from hemm_torch.deploy.cli.options import add_options, given_options, positive
from hemm_torch.model.plan import Plan, Schedule, Step
from hemm_torch.model.signature import Key, plain


def _convert_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("network", metavar="NETWORK", help="file.py:NAME or module:NAME; NAME(...) calls it first")
    add("--weights", type=Path, metavar="FILE", help="its state_dict, as .safetensors or .pt")
    add("--example", type=Path, nargs="+", required=True, metavar="FILE", help=f"its inputs: {', '.join(SUFFIXES)}")
    add("--calibration", type=Path, nargs="+", metavar="FILE", help="many more inputs (default: the example)")
    add("--plain", nargs="+", default=[], metavar="INPUT", help="the names or positions of unencrypted inputs")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="for the model, which the server needs")
    add("--spec", type=Path, required=True, metavar="FILE", help="for the spec, which clients need")
    add_options(parser, whole_model=True)
    Pixels.add_arguments(parser)


def _convert(arguments: Namespace) -> Report:
    inputs = [arguments.weights, *arguments.example, *(arguments.calibration or ())]
    places.check_outputs(arguments.output, arguments.spec, inputs=inputs)
    options, pixels = given_options(arguments), Pixels.of(arguments)
    example = _example(tensors := read_inputs(arguments.example, pixels, {}), arguments.plain)
    expected = {key: Expected.like(value) for key, value in tensors.items()}
    calibration = arguments.calibration and read_inputs(arguments.calibration, pixels, expected)
    with imported_network(arguments.network, arguments.weights) as network:
        places.check_outputs(arguments.output, arguments.spec, inputs=source_files(arguments.network))
        model = convert(network, example, calibration=calibration, **options)
    places.save(model, arguments.output)
    places.save(model.spec, arguments.spec)
    return Report(
        f"{model.plan}\n\nWrote the model to {arguments.output}, and its spec to {arguments.spec}.",
        {"model": str(arguments.output), "spec": str(arguments.spec), "plan": _plan_data(model.plan)},
    )


def _example(tensors: dict[Key, Any], unencrypted: list[str]) -> Any:
    if unknown := set(unencrypted) - set(map(str, tensors)):
        raise HemmError(f"--plain names {sorted(unknown)}, but the example has {list(tensors)}. Name some of those.")
    values = {key: plain(tensor) if str(key) in unencrypted else tensor for key, tensor in tensors.items()}
    if all(isinstance(key, str) for key in values):
        return values
    if set(values) != set(range(len(values))):
        raise HemmError(
            f"The example has the inputs {list(values)}, which mix names and positions. Give a file for each, or one "
            ".safetensors file with the names of all."
        )
    return tuple(values[position] for position in range(len(values))) if len(values) > 1 else values[0]


def _plan_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=places.MODEL_HELP)
    parser.add_argument("--details", action="store_true", help="show every step, and not just each module")


def _plan(arguments: Namespace) -> Report:
    model, shown = places.load_model(arguments.model), Plan.details if arguments.details else Plan.__repr__
    if not isinstance(model, ServerModel):
        return Report(shown(model.plan), _plan_data(model.plan))
    plans = {name: model[name].plan for name in model.specs}
    return Report(
        "\n\n".join(f"Layer {name}\n{shown(plan)}" for name, plan in plans.items()),
        {"layers": {name: _plan_data(plan) for name, plan in plans.items()}},
    )


def _plan_data(plan: Plan) -> dict[str, Any]:
    return {
        "backend": plan.backend,
        **_picked(plan.parameters, "scheme", "security", "ring_degree", "modulus_bits", "depth"),
        **_picked(plan, "rotation_keys", "key_bytes", "peak_bytes"),
        "quantization": plan.quantization and asdict(plan.quantization),
        "schedules": [_schedule_data(schedule) for schedule in plan.schedules],
    }


def _schedule_data(schedule: Schedule) -> dict[str, Any]:
    figures = _picked(schedule, "client_seconds", "bytes_up", "bytes_down")
    return {"rows": schedule.lanes, **figures, "steps": [_step_data(step) for step in schedule.steps]}


def _step_data(step: Step) -> dict[str, Any]:
    names = ("name", "folded", "shape", "algorithm", "degree", "levels", "bootstraps", "counts", "seconds", "range")
    return _picked(step, *names) | {"proved": bool(step.proved), "status": step.status}


def _picked(source: object, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def _explain_arguments(parser: ArgumentParser) -> None:
    for name, meaning in (("n", "rows of the left matrix"), ("m", "its columns"), ("p", "columns of the right one")):
        parser.add_argument(name, type=positive, metavar=name.upper(), help=meaning)
    parser.add_argument("--plain", choices=("left", "right"), help="the matrix that is not encrypted (default: none)")
    add_options(parser, whole_model=False)


def _explain(arguments: Namespace) -> Report:
    with progress("Planning with each algorithm"):
        found = explain(arguments.n, arguments.m, arguments.p, plain=arguments.plain, **given_options(arguments))
    return Report(str(found), {"chosen": found.chosen, "candidates": [asdict(candidate) for candidate in found]})


CONVERT = Command("convert", "Plan a network for encrypted inputs.", _convert_arguments, _convert)
PLAN = Command("plan", "Show the plan of a converted model.", _plan_arguments, _plan)
EXPLAIN = Command("explain", "Compare the algorithms for one matrix product.", _explain_arguments, _explain)
