"""DistilGPT2 writes text while a server runs the linear layers of its blocks on ciphertexts."""

from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import hemm_torch as hemm
from examples.llm_layers.hosting import EXAMPLE
from examples.mnist.inference import Costs
from examples.tracking import log_results, tracked

LAYERS = ["transformer.h.*.c_attn", "transformer.h.*.c_proj", "transformer.h.*.c_fc"]


def generate_text(checkpoint: str, prompt: str, tokens: int, output: Path) -> None:
    with tracked("llm_layers", output, "gpt2") as store:
        _generate(checkpoint, prompt, tokens)
    print(f"Logged: mlflow ui --backend-store-uri {store}")


@torch.no_grad()
def _generate(checkpoint: str, prompt: str, tokens: int) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint)
    net: Any = AutoModelForCausalLM.from_pretrained(checkpoint)
    inputs = tokenizer(prompt or tokenizer.bos_token, return_tensors="pt")

    print(f"Converting the linear layers of {checkpoint}, and making keys", flush=True)
    costs = Costs()
    with costs.timing("setup"):
        model = hemm.hybrid(net, EXAMPLE, layers=LAYERS)

    greedy = {"max_new_tokens": tokens, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    with costs.timing("generate"), tqdm(total=tokens, unit="token", leave=False) as bar:
        model.client_model.register_forward_hook(lambda *_: _advance(bar))
        encrypted = model.generate(**inputs, **greedy)[0]
    expected = net.generate(**inputs, **greedy)[0]

    start, report = inputs["input_ids"].shape[1], model.report()
    same = sum(x == y for x, y in zip(encrypted[start:].tolist(), expected[start:].tolist(), strict=False))
    print(f"{report}\n\nEncrypted: {tokenizer.decode(encrypted)!r}\nPyTorch:   {tokenizer.decode(expected)!r}")
    print(f"The same as PyTorch: {same} of {len(expected) - start} tokens")
    print(f"Set-up {costs.seconds['setup']:.1f} s, generation {costs.seconds['generate']:.1f} s")

    # The text stays out of the log: it is the client's secret.
    metrics = costs.as_metrics("total") | vars(report.total) | {"key_bytes": report.key_bytes, "same_tokens": same}
    parameters = {"example": "gpt2", "model": checkpoint, "tokens": tokens, "security": report.security}
    log_results(parameters=parameters, metrics=metrics)


def _advance(bar: Any) -> None:
    bar.update()
