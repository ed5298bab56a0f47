"""All of DistilBERT on an encrypted sentence. The client only tokenizes, embeds and encrypts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DistilBertForSequenceClassification

import hemm_torch as hemm
from examples.llm_layers.round_trip import round_trip
from examples.llm_layers.sentences import REVIEWS, SENTENCES
from examples.mnist.inference import Costs
from examples.tracking import log_results, tracked

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LENGTH = 32


class Classifier(nn.Module):
    """The server's part: every encoder layer, and the classifier."""

    def __init__(self, net: Any) -> None:
        super().__init__()
        self.layers = net.distilbert.transformer.layer
        self.head = nn.Sequential(net.pre_classifier, nn.ReLU(), net.classifier)

    def forward(self, tokens: Tensor, is_token: Tensor) -> Any:
        for layer in self.layers:
            tokens = layer(tokens, is_token[:, None, None])
        return self.head(tokens[:, 0])


class Sentiment:
    """A pretrained model, split between the client and the server."""

    def __init__(self, checkpoint: str) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint)
        self._net = AutoModelForSequenceClassification.from_pretrained(checkpoint, attn_implementation="sdpa")
        if not isinstance(self._net, DistilBertForSequenceClassification):
            raise hemm.HemmError(f"{checkpoint} is not a DistilBERT classifier. Choose another --model.")

    def fits(self, sentence: str) -> bool:
        return len(self._tokenizer(sentence)["input_ids"]) <= LENGTH

    @torch.no_grad()
    def embedded(self, sentences: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The tokens, and the mask that hides their padding. Both get encrypted."""
        text = self._tokenized(sentences)
        return self._net.distilbert.embeddings(text["input_ids"]), text["attention_mask"].bool()

    @torch.no_grad()
    def logits(self, sentences: Sequence[str]) -> Tensor:
        """PyTorch's own."""
        text = self._tokenized(sentences)
        logits: Tensor = self._net(text["input_ids"], text["attention_mask"]).logits
        return logits

    def verdict(self, logits: Tensor) -> str:
        chance, label = logits.flatten().softmax(0).max(0)
        return f"{self._net.config.id2label[int(label)]} ({chance:.2%})"

    def converted(self, file: Path | None) -> hemm.EncryptedModel:
        """From `file` if that exists, and else into it."""
        if file and file.exists():
            model: hemm.EncryptedModel = hemm.load(file)
            return model
        print("Converting, which takes a few minutes", flush=True)
        tokens, is_token = self.embedded(SENTENCES + REVIEWS)
        # A class needs less precision than the default. All weights encoded would pass 100 GB, so none are kept.
        options: dict[str, Any] = {"tolerance": 0.03, "precision": 3, "cache_bytes": 0}
        model = hemm.convert(
            Classifier(self._net).eval(), (tokens[:1], is_token[:1]), calibration=(tokens, is_token), **options
        )
        if file:
            hemm.save(model, file)
        return model

    def _tokenized(self, sentences: Sequence[str]) -> Any:
        return self._tokenizer(
            list(sentences), padding="max_length", max_length=LENGTH, truncation=True, return_tensors="pt"
        )


def classify_sentences(checkpoint: str, sentences: Sequence[str], converted: Path | None, output: Path) -> None:
    sentiment, costs, agreeing = Sentiment(checkpoint), Costs(), 0
    for sentence in sentences:
        if not sentiment.fits(sentence):
            raise hemm.HemmError(f"{sentence!r} has more than {LENGTH} tokens. Shorten it.")
    with tracked("llm_layers", output, "distilbert") as store:
        with costs.timing("convert"):
            model = sentiment.converted(converted)
        print(str(model.plan).partition("Predicted: ")[2], flush=True)
        # In seconds, this refuses a sentence that would leave the calibrated ranges.
        model.emulate(*sentiment.embedded(sentences))
        with costs.timing("keygen"):
            client = hemm.Client(model.spec)
        for sentence in sentences:
            print(f"\n{sentence}", flush=True)
            own, expected = Costs(), sentiment.logits([sentence])
            logits = round_trip(model, client, sentiment.embedded([sentence]), own)
            agreeing += int(logits.argmax() == expected.argmax())
            print(f"Encrypted: {sentiment.verdict(logits)}. PyTorch: {sentiment.verdict(expected)}.")
            print(f"Largest error of a logit: {(logits - expected).abs().max():.2g}\n{own}", flush=True)
        print(f"\nPyTorch's class on {agreeing} of {len(sentences)} sentences\n{costs}")
        # Autolog has the times by kind of operation. The logits stay out: they hold the decryption noise.
        parameters = {"example": "distilbert", "model": checkpoint, "sentences": len(sentences)}
        log_results(parameters=parameters, metrics=costs.as_metrics("setup"))
    print(f"Logged: mlflow ui --backend-store-uri {store}")
