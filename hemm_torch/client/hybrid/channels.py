"""A layer's round trips: the client encrypts its inputs, asks the server, and decrypts the answer."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import Any, NoReturn, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from hemm_torch.client.client import Client
from hemm_torch.client.hybrid.calls import call_with
from hemm_torch.client.hybrid.matrices import Columns, row_sizes
from hemm_torch.client.hybrid.probes import as_tokens, tensors_in
from hemm_torch.client.hybrid.report import Traffic
from hemm_torch.client.hybrid.server import LayerSpec
from hemm_torch.core import HemmError, OutOfRange
from hemm_torch.tensor import EncryptedTensor

Server: TypeAlias = Callable[[str, Any], Any]


class Channel:
    """Makes one layer's round trips. It is not a module, which keeps a local server out of the client's weights."""

    def __init__(self, name: str, by_token: bool, client: Client, server: Server) -> None:
        self.name, self.client, self.traffic = name, client, Traffic()
        self._by_token, self._server, self._lock = by_token, server, threading.Lock()

    def __call__(self, inputs: Any) -> Any:
        first = tensors_in(inputs)[0]
        if not self._by_token:
            return tree_map_only(Tensor, lambda y: y.to(first.device), self._results(inputs))
        if len({x.shape[:-1] for x in tensors_in(inputs)}) > 1:
            raise HemmError("Its inputs differ in their leading dimensions, as the example's did not. Expand them.")
        try:
            results = self._results(as_tokens(inputs))
        except OutOfRange as error:
            raise OutOfRange.merged([error], first.shape[1:-1].numel()) from None
        return tree_map_only(Tensor, lambda y: y.reshape(first.shape[:-1] + y.shape[1:]).to(first.device), results)

    def _results(self, inputs: Any) -> Any:
        if self.client.spec.signature is None:
            return self._round_trip(partial(tree_map_only, Tensor, self.client.encrypt, inputs))
        return self._round_trip(partial(call_with, self.client.encrypt, inputs))

    def _round_trip(self, encrypt: Callable[[], Any]) -> Any:
        start, request, sent = perf_counter(), encrypt(), perf_counter()
        response = self._server(self.name, request)
        received = perf_counter()
        results = self.client.decrypt(response)
        client_seconds = sent - start + perf_counter() - received
        trip = Traffic(1, _nbytes(request), _nbytes(response), client_seconds, received - sent)
        with self._lock:
            self.traffic += trip
        return results

    def __reduce__(self) -> NoReturn:
        raise HemmError(
            "A hybrid model and its client_model hold secret keys, and cannot be pickled or copied. Pass on "
            "server_model, or client_model.state_dict()."
        )


class SharedAnswer(threading.local):
    """Keeps a thread's answer for the other layers that share its request, until each has taken its part."""

    def __init__(self, names: frozenset[str]) -> None:
        self._names, self._waiting = names, set[str]()
        self._kept: tuple[Tensor, Tensor, Tensor] | None = None

    def get(self, name: str, x: Tensor, ask: Callable[[Tensor], Tensor]) -> Tensor:
        # Equal values alone do not count, as the number of requests would then depend on them.
        if not (self._kept and name in self._waiting and self._kept[0] is x and self._kept[1].equal(x)):
            self._kept, self._waiting = (x, x.detach().clone(), ask(x)), set(self._names)
        answer = self._kept[2]
        self._waiting.remove(name)
        if not self._waiting:
            self._kept = None
        return answer


class LinearChannel(Channel):
    """Scales each row to the allowed range before it is encrypted, so that none is out of range or lost in noise."""

    def __init__(self, name: str, columns: Columns, shared: SharedAnswer, client: Client, server: Server) -> None:
        super().__init__(name, True, client, server)
        self._columns, self._shared = columns, shared
        ((self._key, wanted),) = client.spec.inputs.items()
        self._features = wanted.arrangement.features - bool(columns.constant)
        self._reach = min(-wanted.allowed.low, wanted.allowed.high)

    def __call__(self, inputs: Any) -> Any:
        if not (isinstance(inputs, Tensor) and inputs.is_floating_point() and inputs.shape[-1:] == (self._features,)):
            given = f"has shape {tuple(inputs.shape)} in {inputs.dtype}" if torch.is_tensor(inputs) else "is no tensor"
            raise HemmError(f"Its input {given}. Give one tensor of {self._features} real features, by position.")
        columns = self._columns
        answer = self._shared.get(self.name, inputs, super().__call__)[..., columns.start : columns.stop].contiguous()
        largest = answer.abs().amax(-1).double().clamp(min=columns.largest)
        if (lost := row_sizes(inputs) > columns.most_ratio * largest).any():
            raise OutOfRange(
                "An input is so much larger than the layer's outputs that they are lost in its noise. Calibrate on "
                "inputs like these, or raise the precision.",
                lost.reshape(len(inputs) if lost.ndim else 1, -1).any(1).nonzero().flatten().tolist(),
            )
        return answer

    def _results(self, inputs: Any) -> Any:
        rows, constant = inputs.detach().cpu().double(), self._columns.constant
        rows = F.pad(rows, (0, 1), value=constant) if constant else rows
        sizes = rows.abs().amax(1, keepdim=True).clamp(min=torch.finfo(rows.dtype).tiny)
        answer = self._round_trip(partial(self.client._encrypt_prepared, {self._key: rows / sizes * self._reach}))
        return (answer / self._reach * sizes).to(inputs.dtype)


def open_channels(specs: Mapping[str, LayerSpec], clients: Mapping[str, Client], server: Server) -> list[Channel]:
    """Returns a channel for each layer. Under general keys the server runs each layer as it is, on its own."""
    linear = {name: x.columns for name, x in specs.items() if x.columns and clients[name].spec.signature}
    requests = {name: columns.request for name, columns in linear.items()}
    shared = {own: SharedAnswer(frozenset(x for x in requests if requests[x] == own)) for own in requests.values()}
    return [
        LinearChannel(name, linear[name], shared[requests[name]], clients[name], server)
        if name in linear
        else Channel(name, layer.by_token, clients[name], server)
        for name, layer in specs.items()
    ]


def _nbytes(structure: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(structure) if isinstance(leaf, EncryptedTensor))
