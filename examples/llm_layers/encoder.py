"""A whole pretrained encoder on encrypted text. The client needs only the spec and the tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

import hemm_torch as hemm
from examples.mnist.inference import Costs
from examples.round_trip import round_trip
from examples.tracking import log_results, tracked


class Encoder(ABC):
    """A Hugging Face model with its tokenizer. It takes texts of up to `length` tokens."""

    name: str
    length: int

    def __init__(self, checkpoint: str, net: Any, calibration: Sequence[str]) -> None:
        self.checkpoint, self.net, self._calibration = checkpoint, net, calibration
        self._tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint)

    @abstractmethod
    def verdict(self, text: str, logits: Tensor) -> str:
        """Says in words what the logits of this text mean."""

    def counted(self, text: str, logits: Tensor) -> Tensor:
        """Returns the logits that matter, with a row for each label that the model gives."""
        return logits

    def fits(self, text: str) -> bool:
        return len(self._tokenizer(text)["input_ids"]) <= self.length

    def tokenized(self, texts: Sequence[str]) -> Any:
        options = {"padding": "max_length", "max_length": self.length, "truncation": True}
        return self._tokenizer(list(texts), return_tensors="pt", **options)

    @torch.no_grad()
    def logits(self, text: str) -> Tensor:
        """Returns PyTorch's own result."""
        logits: Tensor = self.net(**self.tokenized([text])).logits
        return logits

    def converted(self, file: Path | None) -> hemm.EncryptedModel:
        """Loads the model from `file` if that exists, and else converts it into that file."""
        if file and file.exists():
            model: hemm.EncryptedModel = hemm.load(file)
            return model
        tokens, one = self.tokenized(self._calibration), self.tokenized(self._calibration[:1])
        model = hemm.convert(self.net, one, calibration=tokens, lookup="client")
        if file:
            hemm.save(model, file)
        return model


def run_texts(encoder: Encoder, texts: Sequence[str], converted: Path | None, output: Path) -> None:
    """Runs each text encrypted, and prints its result beside PyTorch's."""
    costs, agreements = Costs(), []
    for text in texts:
        if not encoder.fits(text):
            raise hemm.HemmError(f"{text!r} has more than {encoder.length} tokens. Shorten it.")
    with tracked("llm_layers", output, encoder.name) as store:
        with costs.timing("convert"):
            model = encoder.converted(converted)
        print(str(model.plan).partition("Predicted: ")[2], flush=True)
        # In seconds, this refuses a text that would leave the calibrated ranges.
        model.emulate(**encoder.tokenized(texts))
        with costs.timing("keygen"):
            client = hemm.Client(model.spec)
        for text in texts:
            print(f"\n{text}", flush=True)
            own = Costs()
            results = round_trip(model, client, encoder.tokenized([text]), own)["logits"], encoder.logits(text)
            print("Encrypted: {}\nPyTorch:   {}".format(*(encoder.verdict(text, x) for x in results)))
            logits, expected = (encoder.counted(text, x) for x in results)
            agreements += (logits.argmax(1) == expected.argmax(1)).tolist()
            print(f"Largest error of a logit: {(logits - expected).abs().max():.2g}\n{own}", flush=True)
        print(f"\nPyTorch's label on {sum(agreements)} of {len(agreements)}\n{costs}")
        # Autolog has the times by kind of operation. The logits stay out: they hold the decryption noise.
        parameters = {"example": encoder.name, "model": encoder.checkpoint, "texts": len(texts)}
        log_results(parameters=parameters, metrics=costs.as_metrics("setup"))
    print(f"Logged: mlflow ui --backend-store-uri {store}")
