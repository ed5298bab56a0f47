"""Where a model's programs run: on the CPU, or on a GPU. Keys, files and the tensors that users hold are the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch

from hemm_torch.backends.coefficients.gemm import Gemm
from hemm_torch.backends.cuda import opening
from hemm_torch.backends.cuda.backend import CudaBackend, backend_on
from hemm_torch.backends.cuda.cache import DeviceCache
from hemm_torch.backends.cuda.keys import key_memory
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.backends.native import NativeBackend
from hemm_torch.backends.seal.native import SealNativeBackend
from hemm_torch.core import HemmError, Parameters
from hemm_torch.ir.cipher import Context

_CPU = torch.device("cpu")
_ON_NATIVE_KERNELS = NativeBackend.name, SealNativeBackend.name
# Each client's keys on each device, which all models share. They go when the client's keys do.
_EVALUATORS: WeakKeyDictionary[Evaluator, dict[torch.device, Evaluator]] = WeakKeyDictionary()


def device_named(name: object) -> torch.device:
    """Takes what `torch.device` takes, and refuses any device that has no kernels."""
    try:
        device = torch.device("cuda", name) if type(name) is int else torch.device(cast(Any, name))
    except (RuntimeError, TypeError, ValueError):
        device = None
    if device is None or device.type not in ("cpu", "cuda") or (device.index or 0) < 0:
        raise HemmError(f"An encrypted model cannot run on {name!r:.60}. Give 'cpu', 'cuda' or a GPU such as 'cuda:1'.")
    return device if device.type == "cuda" else _CPU


def require_runnable(device: torch.device, backend: str, parameters: Parameters) -> None:
    if device != _CPU and (backend not in _ON_NATIVE_KERNELS or parameters.scheme != "ckks"):
        raise HemmError(
            f"A GPU runs only CKKS on the native backend, and this plan is {parameters.scheme.upper()} on {backend}. "
            "Keep it on 'cpu', or convert with scheme='ckks' and backend='native'."
        )


class Placement:
    """On the CPU, nothing has to move."""

    device = _CPU

    @staticmethod
    def on(device: torch.device) -> Placement:
        """Returns a placement for one model, which holds none of its weights yet."""
        return ON_THE_CPU if device == _CPU else _GpuPlacement(device)

    def __reduce__(self) -> tuple[Callable[[torch.device], Placement], tuple[torch.device]]:
        return Placement.on, (self.device,)

    @contextmanager
    def running(self, context: Context) -> Iterator[Context]:
        """Yields the context in which operations run here."""
        yield context

    def sent(self, context: Context, x: Ciphertexts) -> Ciphertexts:
        """Brings ciphertexts of the host here, for a context that `running` gave."""
        return x

    def fetched(self, context: Context, x: Ciphertexts) -> Ciphertexts:
        return x


ON_THE_CPU = Placement()


class _GpuPlacement(Placement):
    def __init__(self, device: torch.device) -> None:
        self._gpu = opening.open_device(device)
        self.device, self._cache = self._gpu.name, DeviceCache(self._gpu)

    @contextmanager
    def running(self, context: Context) -> Iterator[Context]:
        try:
            with self._gpu.active():
                constants, evaluator = replace(context.constants, cache=self._cache), self._evaluator(context.evaluator)
                # Everything is here already, whatever `gemm_device` says.
                yield replace(context, evaluator=evaluator, constants=constants, gemm=Gemm())
        except torch.cuda.OutOfMemoryError:
            self._cache = DeviceCache(self._gpu)
            key_memory(self._gpu).clear()
            raise HemmError(
                f"{self.device} ran out of memory, and has dropped this model's weights and all keys. Try again with a "
                "smaller batch or fewer calls at once, or use 'cpu'."
            ) from None

    def sent(self, context: Context, x: Ciphertexts) -> Ciphertexts:
        return replace(x, items=cast(CudaBackend, context.evaluator.backend).upload(x.items))

    def fetched(self, context: Context, x: Ciphertexts) -> Ciphertexts:
        return replace(x, items=cast(CudaBackend, context.evaluator.backend).download(x.items))

    def _evaluator(self, host: Evaluator) -> Evaluator:
        if host.backend.name not in _ON_NATIVE_KERNELS:
            raise HemmError(
                f"These keys are of the {host.backend.name} backend, which a GPU cannot run. Make them with "
                "hemm.Client(model.spec), or move the model to 'cpu'."
            )
        known = _EVALUATORS.setdefault(host, {})
        if self.device not in known:
            backend = backend_on(self._gpu, cast(NativeBackend, host.backend))
            known[self.device] = replace(host, backend=backend, keys=backend.keys_from(host.keys))
        return known[self.device]
