"""What the softmaxes, layer norms and GELUs of a pretrained encoder get on real sentences."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModel, AutoTokenizer

import hemm_torch as hemm

KINDS = ("Softmax", "LayerNorm", "GELU")


@dataclass(frozen=True)
class Layer:
    kind: str
    number: int
    function: Callable[..., Tensor]
    values: Tensor
    """The input that is encrypted, for each sentence."""
    mask: tuple[Tensor, ...] = ()

    @property
    def measure(self) -> Tensor:
        """For each sentence, the quantities whose range the polynomials must cover."""
        return (self.values.var(-1, correction=0) if self.kind == "LayerNorm" else self.values).flatten(1)

    @property
    def width(self) -> float:
        """How hard it is to approximate, among layers of its kind."""
        low, high = self.measure.aminmax()
        return float(high / low if self.kind == "LayerNorm" else high - low)

    def inputs(self, sentences: slice | Tensor) -> tuple[Tensor, ...]:
        return tuple(x[sentences] for x in (self.values, *self.mask))

    def example(self, sentences: Tensor) -> tuple[Any, ...]:
        values, *mask = self.inputs(sentences)
        return values, *map(hemm.plain, mask)


def attention_weights(scores: Tensor, keep: Tensor) -> Tensor:
    return scores.masked_fill(~keep[:, None, None], -torch.inf).softmax(-1)


class _Watcher(TorchFunctionMode):
    """Keeps the layers of one kind, or only the widest of them."""

    def __init__(self, kind: str, keep: Tensor, *, widest: bool) -> None:
        super().__init__()
        self.layers: list[Layer] = []
        self._kind, self._keep, self._widest, self._count = kind, keep, widest, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and self._kind == "Softmax":
            queries, keys = args[:2]
            self._add(attention_weights, queries @ keys.mT * queries.shape[-1] ** -0.5, self._keep)
        elif function is F.layer_norm and self._kind == "LayerNorm":
            norm = nn.LayerNorm(args[1], kwargs["eps"])
            norm.weight, norm.bias = kwargs["weight"], kwargs["bias"]
            self._add(norm, args[0])
        elif function is F.gelu and self._kind == "GELU":
            self._add(nn.GELU(), args[0])
        return function(*args, **kwargs)

    def _add(self, function: Callable[..., Tensor], values: Tensor, *mask: Tensor) -> None:
        self.layers.append(Layer(self._kind, self._count, function, values, mask))
        self._count += 1
        if self._widest:
            self.layers = [max(self.layers, key=lambda layer: layer.width)]


def layers_of(name: str, kind: str, sentences: list[str], tokens: int, *, widest: bool) -> list[Layer]:
    """Sentences are cut or padded to `tokens`."""
    batch = AutoTokenizer.from_pretrained(name)(
        sentences, padding="max_length", max_length=tokens, truncation=True, return_tensors="pt"
    )
    encoder = AutoModel.from_pretrained(name, attn_implementation="sdpa").eval()
    with torch.no_grad(), _Watcher(kind, batch["attention_mask"].bool(), widest=widest) as watcher:
        encoder(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])
    layers: list[Layer] = watcher.layers
    return layers
