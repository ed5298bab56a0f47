"""All that is ever logged of a model or a call. Nothing here reads a key, or the values of a tensor."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from hemm_torch.compiler.options import Options
from hemm_torch.core import Counts
from hemm_torch.model.plan import COUNT_COLUMNS, Plan, Step
from hemm_torch.model.spec import Spec
from hemm_torch.tensor import EncryptedTensor
from hemm_torch.tensor.matrix_store import MatrixStore

_LONGEST_NAME = 100


def spec_parameters(spec: Spec) -> dict[str, object]:
    names = ("scheme", "security", "ring_degree", "modulus_bits", "depth", "scale_bits")
    return {"plan/backend": spec.backend} | {f"plan/{name}": getattr(spec.parameters, name) for name in names}


def plan_parameters(plan: Plan) -> dict[str, object]:
    algorithms = {step.algorithm for schedule in plan.schedules for step in schedule.steps if step.algorithm}
    return {
        "plan/algorithms": ", ".join(sorted(algorithms)),
        "plan/rows_per_block": ", ".join(str(schedule.lanes) for schedule in plan.schedules),
    }


def option_parameters(arguments: Mapping[str, Any]) -> dict[str, object]:
    """The options among the arguments of `convert`, which leaves out the example and the calibration inputs."""
    return {f"convert/{option.name}": arguments[option.name] for option in fields(Options) if option.name in arguments}


def plan_metrics(plan: Plan) -> dict[str, float]:
    """Returns the plan's figures for one block of rows in its first packing."""
    total = sum((step.counts for step in plan.steps), Counts())
    metrics = {
        "plan/server_seconds": sum(step.seconds for step in plan.steps),
        "plan/key_bytes": plan.key_bytes,
        "plan/rotation_keys": plan.rotation_keys,
    }
    for count in COUNT_COLUMNS.values():
        metrics[f"plan/{count}"] = total[count]
        metrics |= _sums(f"{count}_by_layer", ((x.name, x.counts[count]) for x in plan.steps if x.counts[count]))
    return metrics


def worst_of(accuracies: list[dict[str, float]]) -> dict[str, float]:
    """A hybrid has one for each layer, and a model just one."""
    worst = max(accuracies, key=lambda figures: figures["calibration_error"], default={})
    return {f"plan/{name}": value for name, value in worst.items()}


def step_metrics(times: list[tuple[Step, float]]) -> dict[str, float]:
    by_kind = _sums("seconds_by_kind", ((kind_of(step), seconds) for step, seconds in times))
    return by_kind | _sums("seconds_by_layer", ((step.name, seconds) for step, seconds in times))


def kind_of(step: Step) -> str:
    if step.bootstraps:
        return "bootstrap"
    if step.degree:
        return "polynomial"
    if len(step.shape) > 2:
        return "matmul"
    return "linear" if step.algorithm else "elementwise"


def ciphertext_bytes(tensors: Iterable[EncryptedTensor]) -> int:
    """Ciphertexts of slots are alike in size, so just one of each tensor is serialized, unless it has evidence."""
    distinct = {id(x.store): x for x in tensors}.values()
    return sum(
        x.nbytes
        if isinstance(x.store, MatrixStore) or x.store.evidence
        else x.ciphertext_count * len(x.ciphertext_bytes(0))
        for x in distinct
    )


def memory_metrics() -> dict[str, float]:
    if sys.platform == "win32":
        return {}
    if sys.platform == "linux":  # where getrusage would count the parent's peak as well
        peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"memory/peak_bytes": peak}


def as_name(text: str) -> str:
    """MLflow takes few characters in a name, and reads slashes and dots as a path."""
    return re.sub(r"[^\w.\- ]", "_", text)[-_LONGEST_NAME:].strip(". ") or "model"


def _sums(group: str, values: Iterable[tuple[str, float]]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    for name, value in values:
        sums[f"{group}/{as_name(name)}"] += value
    return sums
