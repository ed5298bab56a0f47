"""The converted model: the server's part."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hemm_torch.compiler.executor import Executor, Runner
from hemm_torch.compiler.plan import Plan, Step
from hemm_torch.compiler.signature import Key
from hemm_torch.compiler.spec import Spec
from hemm_torch.core.errors import HemmError
from hemm_torch.core.observation import observed
from hemm_torch.tensor.encrypted import EncryptedTensor


class EncryptedModel(nn.Module):
    """A model with its plan. It holds no keys, so it serves any number of clients, also at once.

    `network` is the copy with `Enc*` layers (`None` for a function), whose layers are also reachable from here.
    """

    network: Any

    def __init__(self, network: nn.Module | None, executor: Runner) -> None:
        super().__init__()
        self.network = network
        self.training = False
        self._executor = executor
        self._planned_weights = self._checksums()

    @property
    def spec(self) -> Spec:
        """What a client needs to make keys and encrypt."""
        return self._executor.spec

    @property
    def plan(self) -> Plan:
        return self._executor.plan

    @observed("server")
    def forward(self, *args: Any, progress: Callable[[Step], object] | None = None, **kwargs: Any) -> Any:
        """Runs the plan, and calls `progress` after each step. Plain tensors run in the clear, without noise."""
        values = self._bind(args, kwargs)
        if any(isinstance(value, EncryptedTensor) for value in values.values()):
            return self._executor.run(values, progress)
        return self._executor.emulate(values, noisy=False)

    def emulate(self, *args: Any, **kwargs: Any) -> Any:
        """Runs plain tensors through the plan's approximations and predicted noise."""
        return self._executor.emulate(self._bind(args, kwargs), noisy=True)

    def encrypt_weights(self, public_keys: Any) -> "EncryptedModel":
        """A model for that client alone, which holds its weights, biases and other constants only as ciphertexts."""
        executor = self._executor
        self._require_unchanged()
        if not isinstance(executor, Executor) or not executor.decisions.packer.encrypted_weights or executor.vault:
            raise HemmError("Weights can be encrypted just once, after hemm.convert(..., encrypt_weights=True).")
        if getattr(getattr(public_keys, "spec", None), "fingerprint", None) != self.spec.fingerprint or not hasattr(
            public_keys, "evaluator"
        ):
            raise HemmError("These are not public keys for this model. Pass hemm.Client(model.spec).public_keys.")
        return EncryptedModel(None, executor.with_encrypted_weights(public_keys.evaluator))

    def _require_unchanged(self) -> None:
        if self._planned_weights != self._checksums():
            raise HemmError("The weights have changed since the plan was made. Convert model.network again.")

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Key, Any]:
        self._require_unchanged()
        signature = self._executor.interface.signature
        return signature.bind(args, kwargs, (*signature.encrypted, *signature.plain))

    def _checksums(self) -> list[int]:
        tensors = (
            tensor.detach().cpu().to_dense().flatten().contiguous() for tensor in (*self.parameters(), *self.buffers())
        )
        return [zlib.crc32(tensor.view(torch.uint8).numpy().data) for tensor in tensors]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            network = self._modules.get("network")
            if network is None or name.startswith("_"):
                raise
            return getattr(network, name)

    def __getitem__(self, position: Any) -> Any:
        return self.network[position]
