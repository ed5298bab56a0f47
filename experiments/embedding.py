"""Embeds encrypted sentences with a pretrained `SentenceTransformer`, unchanged, and compares with PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer

import hemm_torch as hemm
from examples.llm_layers.command import MINILM
from examples.llm_layers.sentences import REVIEWS, SENTENCES
from examples.mnist.inference import Costs
from examples.round_trip import round_trip
from experiments.command import new_parser, record
from experiments.measurement import peak_memory_bytes
from experiments.tables import markdown
from experiments.units import duration, size

LENGTH = 32


@torch.no_grad()
def main() -> None:
    parser = new_parser("embedding", __doc__)
    parser.add_argument("sentence", nargs="?", default="My doctor has asked me to come back for a second scan.")
    options, net, costs = parser.parse_args(), SentenceTransformer(MINILM, device="cpu").eval(), Costs()

    def tokenized(texts: list[str]) -> Any:
        return net.tokenizer(texts, padding="max_length", max_length=LENGTH, truncation=True, return_tensors="pt")

    if len(net.tokenizer(options.sentence)["input_ids"]) > LENGTH:
        parser.error(f"the sentence has more than {LENGTH} tokens")
    tokens = tokenized([options.sentence])
    with costs.timing("convert"):
        model = hemm.convert(net, tokenized(SENTENCES[:1]), calibration=tokenized(SENTENCES + REVIEWS), lookup="client")
    print(model.plan, flush=True)
    result = round_trip(model, hemm.Client(model.spec), tokens, costs)["sentence_embedding"]
    cosine = float(F.cosine_similarity(result, net.encode([options.sentence], convert_to_tensor=True)))
    row = {
        "Cosine": f"{cosine:.5f}",
        **{name.capitalize(): duration(seconds) for name, seconds in costs.seconds.items()},
        "Predicted": f"{duration(sum(x.seconds for x in model.plan.steps))}, {size(model.plan.peak_bytes)}",
        "Up; down": f"{size(costs.nbytes['request'])}; {size(costs.nbytes['response'])}",
        "Public keys": size(model.plan.key_bytes),
        "Peak memory": size(peak_memory_bytes()),
    }
    print(markdown([row]))
    record("embedding", options.output, {"minilm": costs.as_metrics("run")}, {"model": MINILM})


if __name__ == "__main__":
    main()
