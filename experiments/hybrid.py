"""Generates text with a hybrid language model between two processes: on loopback, and through a throttled link."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from examples.llm_layers.chat import SMOLLM, Meter, TokenCost
from examples.llm_layers.command import LETTER
from examples.llm_layers.hosting import connected, hosted
from experiments.harness.command import new_parser, record
from experiments.harness.tables import markdown
from experiments.harness.units import duration, size
from experiments.serving.proxy import proxied

MODELS = {"smollm2": SMOLLM, "distilgpt2": "distilbert/distilgpt2"}
PROMPT, TOKENS = 64, 20


def measure(checkpoint: str, head: bool, bandwidth: float, latency: float) -> dict[str, dict[str, float]]:
    """Returns the figures for each token of the prompt, and for each generated one after the first."""
    with TemporaryDirectory() as folder, hosted(checkpoint, Path(folder), head) as url, proxied(url) as link:
        direct, tokenizer = connected(Path(folder), url)
        throttled, _ = connected(Path(folder), link.url)
        prompt = tokenizer(LETTER, return_tensors="pt")["input_ids"][:, :PROMPT]
        for model in (direct, throttled):  # The first call uploads the keys.
            model(prompt[:, :1])
        link.bandwidth, link.latency, before = bandwidth, latency, sum(link.nbytes)
        fast, slow = _generated(direct, prompt), _generated(throttled, prompt)
        # The link also carries the headers of HTTP and of the files.
        overhead = (sum(link.nbytes) - before - sum(x.nbytes for x in slow)) / sum(x.round_trips for x in slow)
    net: Any = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    expected = net.generate(prompt, **_greedy(prompt))[0, PROMPT:].tolist()
    same = min(sum(cost.token == token for cost, token in zip(costs, expected, strict=True)) for costs in (fast, slow))
    shared = {"same_tokens": same, "connections": link.connections, "key_bytes": direct.report().key_bytes}
    return {
        "prompt": _figures(fast[:1], slow[:1], overhead, PROMPT) | shared,
        "generated": _figures(fast[1:], slow[1:], overhead, 1) | shared,
    }


def _greedy(prompt: torch.Tensor) -> dict[str, Any]:
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    return {"attention_mask": torch.ones_like(prompt), "do_sample": False, "pad_token_id": 0, **lengths}


def _generated(model: Any, prompt: torch.Tensor) -> list[TokenCost]:
    model.generate(prompt, streamer=(meter := Meter(model)), **_greedy(prompt))
    return meter.costs


def _figures(fast: Sequence[TokenCost], slow: Sequence[TokenCost], overhead: float, tokens: int) -> dict[str, float]:
    """The server's time is the wait on loopback, and the link's is what the throttle adds to that."""
    server, waiting = (mean(cost.waiting_seconds for cost in costs) / tokens for costs in (fast, slow))
    total = mean(cost.seconds for cost in slow) / tokens
    return {
        "bytes": mean(cost.nbytes + overhead * cost.round_trips for cost in slow) / tokens,
        "round_trips": mean(cost.round_trips for cost in slow) / tokens,
        "loopback_seconds": mean(cost.seconds for cost in fast) / tokens,
        "seconds": total,
        "client_seconds": total - waiting,
        "link_seconds": waiting - server,
        "server_seconds": server,
    }


def _row(name: str, run: dict[str, float]) -> dict[str, str]:
    parts = {x.capitalize(): duration(run[f"{x}_seconds"]) for x in ("client", "link", "server")}
    return {
        "For each token": name,
        "Traffic": size(int(run["bytes"])),
        "Round trips": f"{run['round_trips']:.3g}",
        "On loopback": duration(run["loopback_seconds"]),
        "Throttled": duration(run["seconds"]),
        **parts,
        "PyTorch's tokens": f"{run['same_tokens']} of {TOKENS}",
        "Keys": size(int(run["key_bytes"])),
        "Connections": str(run["connections"]),
    }


@torch.no_grad()
def main() -> None:
    parser = new_parser("hybrid", __doc__)
    parser.add_argument("--rows", nargs="+", choices=MODELS, default=list(MODELS), help="default: all")
    parser.add_argument("--head", action="store_true", help="put the output head on the server too")
    parser.add_argument("--bandwidth", type=float, default=12.5e6, metavar="N", help="bytes a second (default: 12.5e6)")
    parser.add_argument("--latency", type=float, default=0.02, metavar="S", help="of a round trip (default: 0.02)")
    options = parser.parse_args()
    link = {"bandwidth": options.bandwidth, "latency": options.latency}
    measured = ((name, measure(MODELS[name], options.head, **link)) for name in options.rows)
    runs = {f"{name}, {part}": run for name, parts in measured for part, run in parts.items()}
    print(markdown([_row(*pair) for pair in runs.items()]))
    record("hybrid", options.output, runs, {"head": options.head, **link})
