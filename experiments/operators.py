"""Runs PyTorch's own samples of every operator through `emulate`, and rewrites the docs' list of operators.

A sample must match PyTorch, or get a `HemmError`. An operator is listed as supported if any of its samples match.
"""

import random
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from multiprocessing import get_context
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

import hemm_torch as hemm
from experiments.harness.command import exit_if_any, new_parser, record
from experiments.harness.environments import ROOT
from experiments.harness.tables import markdown

PAGE = ROOT / "docs" / "operations.md"
_START, _END = "<!-- operators -->", "<!-- /operators -->"
_MATCHES, _WRONG = "matches", "FAULT"
# The polynomials get `tolerance`, and the noise a tenth of that.
_CLOSE = 0.015
_MOST_VALUES = 4096
# These leave their values undefined, so that no result is right or wrong.
_UNDEFINED = re.compile(r"empty|resize")


def operators() -> dict[str, Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    return {x.full_name: x for x in op_db if x.supports_dtype(torch.float32, "cpu") and not _UNDEFINED.search(x.name)}


def outcomes(name: str, samples: int) -> list[str]:
    """Returns for each sample whether it matches, why it was refused, or what went wrong."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    operator, found = operators()[name], []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for sample in _some(list(_usable(operator)), samples):
            found.append(_outcome(operator, sample))
            # All of its samples would only say the same again.
            if len(found) == 3 and all("is not supported" in outcome for outcome in found):
                break
    return found


def _usable(operator: Any) -> Iterator[Any]:
    for sample in islice(operator.sample_inputs("cpu", torch.float32), 200):
        tensors = list(filter(torch.is_tensor, tree_leaves((sample.input, sample.args))))
        if tensors and sum(x.numel() for x in tensors) <= _MOST_VALUES:
            yield sample


def _some(samples: list[Any], count: int) -> list[Any]:
    return random.Random(0).sample(samples, min(count, len(samples)))


def _outcome(operator: Any, sample: Any) -> str:
    """The tensors of the sample's first argument are encrypted, and the others are constants."""
    leaves, structure = tree_flatten(sample.input)

    def call(*tensors: Any) -> Any:
        given = iter(tensors)
        first = tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], structure)
        args, kwargs = tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, (sample.args, sample.kwargs))
        return operator.op(first, *args, **kwargs)

    inputs = tuple(filter(torch.is_tensor, leaves))
    try:
        result = hemm.convert(call, inputs, batch_dim=None, security=None).emulate(*inputs)
        for got, wanted in zip(tree_leaves(result), tree_leaves(call(*(x.clone() for x in inputs))), strict=True):
            room = _CLOSE * (float(wanted.double().abs().max()) or 1) if torch.is_tensor(wanted) else 0
            torch.testing.assert_close(
                got, wanted, rtol=0, atol=room if torch.as_tensor(wanted).is_floating_point() else 0
            )
    except hemm.HemmError as error:
        return _cause(str(error))
    except Exception as error:
        return f"{_WRONG}: {type(error).__name__}: {str(error)[:200]!r} on {sample.summary()[:300]}"
    return _MATCHES


def _cause(message: str) -> str:
    """Returns the first sentence of a message, without its place and its numbers."""
    sentence = re.split(r"\. [A-Z]|\n", message.partition("\n  - ")[2] or message)[0]
    return re.sub(r"[-+]?\d[\d.e+-]*|\([\d, ]*\)", "…", re.sub(r"^[\w.]+(, from \S+)?: ", "", sentence))[:100]


def listed(names: list[str]) -> str:
    groups: dict[str, list[str]] = {}
    for name in names:
        module = re.match(r"(nn\.functional|fft|linalg|special|masked)\.", name)
        own = name.removeprefix(module[0]) if module else name
        groups.setdefault(f"torch.{module[1]}" if module else "torch", []).append(own.partition(".")[0])
    rows = [
        {"Module": f"`{module}`", "Operators": ", ".join(f"`{x}`" for x in sorted(set(own)) if x[0] != "_")}
        for module, own in groups.items()
    ]
    return markdown(rows)


def main() -> None:
    parser = new_parser("operators", __doc__)
    parser.add_argument(
        "--only", nargs="+", metavar="NAME", help="just these operators, and leave the docs as they are"
    )
    parser.add_argument("--samples", type=int, default=16, metavar="N", help="the most for an operator (default: 16)")
    options = parser.parse_args()
    names = options.only or list(operators())
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        found = dict(zip(names, pool.map(partial(outcomes, samples=options.samples), names), strict=True))
    faults = [f"{name}: {x}" for name, own in found.items() for x in own if x.startswith(_WRONG)]
    supported = [name for name, own in found.items() if _MATCHES in own]
    counts = Counter(outcome for name in supported for outcome in found[name])
    matches, total = counts.pop(_MATCHES, 0), sum(len(found[name]) for name in supported)
    refusals = markdown([{"Refusal": cause, "Samples": str(count)} for cause, count in counts.most_common(5)] or [{}])
    summary = (
        f"Of {total:,} samples for these {len(supported)} operators and variants, in PyTorch "
        f"{torch.__version__.partition('+')[0]}, {matches:,} match and {total - matches:,} get a `HemmError`. "
        "The most common are these."
    )
    text = "\n\n".join([listed(supported), textwrap.fill(summary, 120), refusals])
    print(text, *faults, sep="\n")
    if not (options.only or faults):
        before, _, rest = PAGE.read_text(encoding="utf-8").partition(_START)
        PAGE.write_text(f"{before}{_START}\n{text}\n{_END}{rest.partition(_END)[2]}", encoding="utf-8")
    figures = {"operators": len(supported), "matches": matches, "refused": total - matches, "faults": len(faults)}
    record("operators", options.output, {"samples": figures}, {"outcomes": found})
    exit_if_any({fault.partition(":")[0] for fault in faults})
