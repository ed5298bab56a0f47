"""The client's stand-in for a layer that runs on the server."""

from collections.abc import Callable
from threading import Lock
from time import perf_counter
from typing import Any, NoReturn, TypeAlias

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hemm_torch.client.client import Client
from hemm_torch.client.hybrid.calls import as_inputs, call_with, positional_names
from hemm_torch.client.hybrid.identity import digest, first_difference, settings_of, without_weights
from hemm_torch.client.hybrid.probes import as_tokens, tensors_in
from hemm_torch.client.hybrid.report import Traffic
from hemm_torch.core import HemmError, OutOfRange
from hemm_torch.tensor import EncryptedTensor

Server: TypeAlias = Callable[[str, Any], Any]


class Channel:
    """Makes one layer's round trips. It is not a module, which keeps a local server out of the client's weights."""

    def __init__(self, name: str, by_token: bool, client: Client, server: Server) -> None:
        self.name, self.client, self.traffic = name, client, Traffic()
        self._by_token, self._server, self._lock = by_token, server, Lock()

    def __call__(self, inputs: Any) -> Any:
        first = tensors_in(inputs)[0]
        if not self._by_token:
            return tree_map_only(Tensor, lambda y: y.to(first.device), self._round_trip(inputs))
        if len({x.shape[:-1] for x in tensors_in(inputs)}) > 1:
            raise HemmError("Its inputs differ in their leading dimensions, as the example's did not. Expand them.")
        try:
            results = self._round_trip(as_tokens(inputs))
        except OutOfRange as error:
            raise OutOfRange.merged([error], first.shape[1:-1].numel()) from None
        return tree_map_only(Tensor, lambda y: y.reshape(first.shape[:-1] + y.shape[1:]).to(first.device), results)

    def _round_trip(self, inputs: Any) -> Any:
        client, start = self.client, perf_counter()
        general = client.spec.signature is None
        request = tree_map_only(Tensor, client.encrypt, inputs) if general else call_with(client.encrypt, inputs)
        sent = perf_counter()
        response = self._server(self.name, request)
        received = perf_counter()
        results = client.decrypt(response)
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


class RemoteLayer(nn.Module):
    """A module with the settings of `layer` but none of its weights, which hands each call to `run`."""

    def __init__(self, name: str, layer: nn.Module, run: Callable[[Any], Any]) -> None:
        super().__init__()
        # A parent may read a layer's settings, and ask whether it has a bias.
        settings = {key: x for key, x in vars(layer).items() if isinstance(x, bool | int | float | str)}
        vars(self).update(settings | dict.fromkeys(layer._parameters))
        self._name, self._kind, self._positional_names = name, type(layer).__name__, positional_names(layer)
        self._run = run
        # Code that looks through a net for its adapters finds this copy, so that a change to them is noticed.
        self._weightless = without_weights(layer)
        self._weights = ""
        self._served_settings: dict[str, Any] = {}
        # PyTorch's fused transformer kernels read weights and bypass layers, unless one has a hook.
        self.register_forward_pre_hook(_keep_inputs)

    def connect(self, channel: Channel, weights: str) -> None:
        """Sends all further calls to the server, whose weights have this digest."""
        self._run, self._weights = channel, weights
        self._served_settings = settings_of(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if difference := first_difference(settings_of(self), self._served_settings):
            raise HemmError(
                f"{self._name} has changed since it went to the server: {difference}. Undo that, or call hybrid again."
            )
        try:
            return self._run(as_inputs(self._positional_names, args, kwargs))
        except OutOfRange as error:
            layer = ".".join(filter(None, (self._name, error.layer)))
            raise OutOfRange(f"{self._name}: {error.cause}", error.rows, layer) from None
        except HemmError as error:
            raise type(error)(f"{self._name}: {error}") from error

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        given = {name: x for name, x in state_dict.items() if name.startswith(prefix)}
        if given and digest(given) != self._weights:
            raise HemmError(f"These weights of {self._name} are not the server's. Call hybrid on a net that has them.")
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return self._kind


def _keep_inputs(*_: object) -> None:
    return None


def _nbytes(structure: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(structure) if isinstance(leaf, EncryptedTensor))
