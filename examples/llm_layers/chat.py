"""A chat with a language model whose linear layers run in another process, on ciphertexts."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, TextStreamer

import hemm_torch as hemm
from examples.llm_layers.hosting import connected, hosted
from examples.tracking import log_run

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class TokenCost(NamedTuple):
    """What it took to get one token. The first of an answer pays for the prompt."""

    token: int
    nbytes: int
    round_trips: int
    seconds: float
    waiting_seconds: float


class Meter:
    """A streamer for `generate` that notes the cost of each token, and passes the token on to another."""

    def __init__(self, model: hemm.HybridModel, streamer: Any = None) -> None:
        self.costs: list[TokenCost] = []
        self._model, self._streamer, self._start = model, streamer, 0.0

    def put(self, tokens: torch.Tensor) -> None:
        if self._start:  # The first call only shows the prompt.
            seconds, total = perf_counter() - self._start, self._model.report().total
            nbytes = total.bytes_up + total.bytes_down
            self.costs.append(TokenCost(int(tokens), nbytes, total.round_trips, seconds, total.server_seconds))
        if self._streamer:
            self._streamer.put(tokens)
        self._model.reset_report()
        self._start = perf_counter()

    def end(self) -> None:
        if self._streamer:
            self._streamer.end()


class Conversation:
    """Keeps the messages and their key-value cache, so that each turn sends only its new tokens."""

    def __init__(self, model: hemm.HybridModel, tokenizer: Any, settings: dict[str, Any]) -> None:
        if not tokenizer.chat_template:
            raise hemm.HemmError("This model has no chat template. Give one that was tuned on instructions.")
        self._model, self._tokenizer, self._settings = model, tokenizer, settings
        self._messages: list[dict[str, str]] = []
        self._cache: Any = DynamicCache()
        self._cached: list[int] = []

    def answer(self, message: str) -> list[TokenCost]:
        """Prints the answer as it comes."""
        tokenizer = self._tokenizer
        self._messages.append({"role": "user", "content": message})
        inputs = tokenizer.apply_chat_template(self._messages, add_generation_prompt=True, return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        # An answer may split into other tokens once it is text.
        if prompt[: len(self._cached)] != self._cached:
            self._cache = DynamicCache()
        meter = Meter(self._model, TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
        (tokens,) = self._model.generate(**inputs, past_key_values=self._cache, streamer=meter, **self._settings)
        self._cached = tokens[:-1].tolist()
        text = tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True)
        self._messages.append({"role": "assistant", "content": text})
        return meter.costs


def chat(
    messages: Sequence[str], checkpoint: str, tokens: int, temperature: float, head: bool, url: str | None, output: Path
) -> None:
    folder = output / (re.sub(r"\W+", "-", checkpoint).strip("-") + "-with-head" * head)
    settings = {"max_new_tokens": tokens, "do_sample": False} | (
        {"do_sample": True, "temperature": temperature} if temperature else {}
    )
    costs: list[TokenCost] = []
    with ExitStack() as stack:
        model, tokenizer = connected(folder, url or stack.enter_context(hosted(checkpoint, folder, head)))
        conversation = Conversation(model, tokenizer, settings)
        for message in messages or _typed():
            costs += (own := conversation.answer(message))
            print(f"\n{'token':<20}{'MB':>8}{'round trips':>14}{'seconds':>10}")
            for token, nbytes, round_trips, seconds, _ in own:
                print(f"{tokenizer.decode(token)!r:<20}{nbytes / 1e6:>8.1f}{round_trips:>14}{seconds:>10.2f}")
    # The text stays out of the log: it is the client's secret.
    metrics = {name: sum(getattr(cost, name) for cost in costs) for name in TokenCost._fields[1:]}
    parameters = {"example": "chat", "model": checkpoint, "tokens": len(costs), "security": model.report().security}
    store = log_run("llm_layers", output, parameters=parameters, metrics=metrics, artifacts=())
    print(f"Logged: mlflow ui --backend-store-uri {store}")


def _typed() -> Iterator[str]:
    print("Type a message, or an empty line to end.\n> ", end="", flush=True)
    while message := sys.stdin.readline().strip():
        yield message
        print("\n> ", end="", flush=True)
