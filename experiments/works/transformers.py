"""Whole transformers: pretrained encoders, an untrained one that needs no download, and a hybrid language model."""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DistilBertConfig, DistilBertForSequenceClassification

import hemm_torch as hemm
from examples.llm_layers.chat import SMOLLM
from examples.llm_layers.command import LETTER, MINILM, REVIEW
from examples.llm_layers.hosting import EXAMPLE
from examples.llm_layers.names import Names
from examples.llm_layers.sentences import REVIEWS, SENTENCES
from examples.llm_layers.sentiment import Sentiment
from experiments.harness.measurement import WorkFailedError
from experiments.harness.work import APPROXIMATED_BITS, Call, Trial, Work, timed
from experiments.works.conversion import Conversion

_TOKENS = 32


class _Transformer(Work):
    @property
    def least_bits(self) -> int:
        return APPROXIMATED_BITS


@dataclass(frozen=True)
class Encoder(_Transformer):
    """One first call of the example `distilbert` or `ner`, on its default text."""

    example: str

    @property
    def labels(self) -> dict[str, str]:
        return {"Work": self.example}

    def prepare(self) -> Trial:
        encoder, text = (Names(), LETTER) if self.example == Names.name else (Sentiment(), REVIEW)
        return Conversion(*timed(encoder.converted, None)).trial(
            lambda _: encoder.counted(text, encoder.logits(text)),
            [encoder.tokenized([text])],
            lambda result: encoder.counted(text, result["logits"]),
        )


@dataclass(frozen=True)
class Embedding(_Transformer):
    """One first call of a pretrained `SentenceTransformer`, unchanged."""

    sentence: str

    @property
    def labels(self) -> dict[str, str]:
        return {"Work": "minilm"}

    def prepare(self) -> Trial:
        from sentence_transformers import SentenceTransformer

        def tokenized(texts: list[str]) -> Any:
            return net.tokenizer(texts, padding="max_length", max_length=_TOKENS, truncation=True, return_tensors="pt")

        net: Any = SentenceTransformer(MINILM, device="cpu").eval()
        if len(net.tokenizer(self.sentence)["input_ids"]) > _TOKENS:
            raise WorkFailedError(f"The sentence has more than {_TOKENS} tokens.")
        conversion = Conversion.of(net, tokenized(SENTENCES[:1]), calibration=tokenized(SENTENCES + REVIEWS))
        expected = net.encode([self.sentence], convert_to_tensor=True)
        return conversion.trial(lambda _: expected, [tokenized([self.sentence])], itemgetter("sentence_embedding"))


@dataclass(frozen=True)
class UntrainedDistilbert(_Transformer):
    device: str
    sizes: tuple[tuple[str, float], ...] = ()
    """Those of its configuration that are not DistilBERT's own."""

    @property
    def labels(self) -> dict[str, str]:
        return {"Work": "distilbert"}

    def prepare(self) -> Trial:
        torch.manual_seed(0)
        sizes: dict[str, Any] = dict(self.sizes)
        net: Any = DistilBertForSequenceClassification(config := DistilBertConfig(**sizes))
        tokens = torch.randint(config.vocab_size, (64, _TOKENS))
        conversion = Conversion.of(net.eval(), tokens[:1], calibration=tokens, lookup="client")
        conversion.model.to(self.device)
        return conversion.trial(lambda x: net(x).logits, tokens[:3].split(1), itemgetter("logits"))


@dataclass(frozen=True)
class HybridToken(_Transformer):
    """One token through SmolLM2-135M, with all linear layers and the head encrypted. No link lies between the sides."""

    @property
    def labels(self) -> dict[str, str]:
        return {"Work": "hybrid token"}

    def prepare(self) -> Trial:
        net: Any = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
        tokens = AutoTokenizer.from_pretrained(SMOLLM)(LETTER, return_tensors="pt")["input_ids"][0, :6, None]
        layers = [name for name, layer in net.named_modules() if isinstance(layer, torch.nn.Linear)]
        model, seconds = timed(hemm.hybrid, net, EXAMPLE, layers)

        def call(token: Tensor) -> Call:
            model.reset_report()
            (result, seconds), total = timed(model, token), model.report().total
            server = total.server_seconds
            return Call(result.logits[0], server, seconds - server, total.bytes_up, total.bytes_down)

        return Trial(call, lambda x: net(x).logits[0], tokens.split(1), seconds, lambda: model.report().key_bytes)
