"""A pretrained BERT layer, or one of its two blocks, on an encrypted sentence."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import AutoModel, AutoTokenizer, BertModel

import hemm_torch as hemm
from examples.llm_layers.sentences import SENTENCES
from examples.mnist.inference import Costs
from examples.round_trip import round_trip
from examples.tracking import log_results, tracked

BLOCKS = ("attention", "feed-forward", "whole")
LEAST_LENGTH = 16


class FeedForward(nn.Module):
    """Two linear layers around GELU, the residual sum and layer norm, for which BERT has no one module."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.intermediate, self.output = layer.intermediate, layer.output

    def forward(self, tokens: Tensor) -> Any:
        return self.output(self.intermediate(tokens), tokens)


@torch.no_grad()
def run_blocks(checkpoint: str, sentence: str, layer: int, block: str | None, output: Path) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint)
    net = AutoModel.from_pretrained(checkpoint, attn_implementation="sdpa")
    if not isinstance(net, BertModel) or not 0 <= layer < len(net.encoder.layer):
        raise hemm.HemmError(f"{checkpoint} has no BERT layer {layer}. Choose another --model or --layer.")

    # The sentence comes first, and the others calibrate. All have one length; an encrypted mask hides the padding.
    length = max(LEAST_LENGTH, len(tokenizer(sentence)["input_ids"]))
    text = tokenizer(
        [sentence, *SENTENCES], padding="max_length", max_length=length, truncation=True, return_tensors="pt"
    )
    tokens = net(**text, output_hidden_states=True).hidden_states[layer]
    whole: Any = net.encoder.layer[layer]
    inputs = tokens, text["attention_mask"].bool()[:, None, None]
    work: dict[str, tuple[nn.Module, tuple[Any, ...]]] = {
        "attention": (whole.attention, inputs),
        "feed-forward": (FeedForward(whole), (whole.attention(*inputs)[0],)),
        "whole": (whole, inputs),
    }

    for name in [block] if block else BLOCKS:
        print(f"\nThe {name} block of layer {layer}, on {sentence!r} as {length} tokens", flush=True)
        parameters = {"example": "bert", "model": checkpoint, "layer": layer, "block": name, "tokens": length}
        with tracked("llm_layers", output, f"bert {name}") as store:
            # The error stays out of the log: it is a sample of the decryption noise.
            log_results(parameters=parameters, metrics=_run_block(*work[name]).as_metrics("run"))
        print(f"Logged: mlflow ui --backend-store-uri {store}")


def _run_block(block: nn.Module, inputs: tuple[Tensor, ...]) -> Costs:
    sentence, others = tuple(x[:1] for x in inputs), tuple(x[1:] for x in inputs)
    costs = Costs()
    with costs.timing("convert"):
        model = hemm.convert(block, tuple(x[:1] for x in others), calibration=others)
    print(model.plan, flush=True)
    with costs.timing("keygen"):
        client = hemm.Client(model.spec)
    costs.nbytes.update(keys=model.plan.key_bytes)
    # The attention block returns a tuple, with the tokens first.
    result, expected = (tree_leaves(x)[0] for x in (round_trip(model, client, sentence, costs), block(*sentence)))
    error, largest = (result - expected).abs().max(), expected.abs().max()
    print(f"\nLargest error against PyTorch: {error:.2g}, or {error / largest:.2%} of the largest output\n{costs}")
    return costs
