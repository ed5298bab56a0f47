"""The client's stand-in for a layer that runs on the server."""

from collections.abc import Callable
from typing import Any

from torch import nn

from hemm_torch.client.hybrid.calls import as_inputs, positional_names
from hemm_torch.client.hybrid.channels import Channel
from hemm_torch.client.hybrid.identity import digest, first_difference, settings_of, without_weights
from hemm_torch.core import HemmError, OutOfRange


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
