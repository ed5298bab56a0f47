"""Runs a planned program on the tensors of a call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from hemm_torch.backends.cache import PlaintextCache
from hemm_torch.backends.constants import Constants, Vault
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.compiler.admission import is_as_encrypted
from hemm_torch.compiler.arrangement import common_batch
from hemm_torch.compiler.emulation import Emulator
from hemm_torch.compiler.exact import require_whole
from hemm_torch.compiler.plan import Plan, Step
from hemm_torch.compiler.planner import Decisions
from hemm_torch.compiler.program import Machine, Value
from hemm_torch.compiler.ranges import RECALIBRATE, Interval
from hemm_torch.compiler.signature import Key, as_tensor, describe
from hemm_torch.compiler.spec import Origin, Spec
from hemm_torch.compiler.tracing import Interface
from hemm_torch.core.errors import HemmError
from hemm_torch.core.sparse import Floats
from hemm_torch.tensor.ciphertext_store import CiphertextStore
from hemm_torch.tensor.encrypted import EncryptedTensor, decrypted_as
from hemm_torch.tensor.view import View


@dataclass(frozen=True, eq=False)
class Runner(ABC):
    """A planned model, and the checks of a call's inputs."""

    interface: Interface
    spec: Spec
    plan: Plan
    plain_ranges: list[Interval]
    """For each result of the tape."""
    plain_dtypes: dict[Key, torch.dtype]

    @abstractmethod
    def run(self, values: Mapping[Key, Any], progress: Callable[[Step], object] | None) -> Any: ...

    @abstractmethod
    def emulate(self, values: Mapping[Key, Any], *, noisy: bool) -> Any: ...

    def graph_inputs(self, values: Mapping[Key, Any]) -> list[Floats]:
        """For a call in the clear."""
        tensors = self._plain_tensors(values) | {key: as_tensor(values[key], describe(key)) for key in self.spec.inputs}
        batch = common_batch(self.interface.arrangements, tensors)
        return [self.spec.rows(key, tensors[key]) for key in self.spec.inputs] + self._plain_rows(tensors, batch)

    def _plain_tensors(self, values: Mapping[Key, Any]) -> dict[Key, torch.Tensor]:
        tensors = {key: as_tensor(values[key], describe(key), plain=True) for key in self.plain_dtypes}
        for key, dtype in self.plain_dtypes.items():
            if not dtype.is_floating_point and not (tensors[key].to(dtype) == tensors[key]).all():
                raise HemmError(
                    f"{describe(key)} has values that its example's {dtype} cannot hold. Convert with such an example."
                )
        return {key: tensors[key].to(dtype) for key, dtype in self.plain_dtypes.items()}

    def _plain_rows(self, tensors: Mapping[Key, torch.Tensor], batch: int) -> list[Floats]:
        results = self.interface.tape.replay(tensors, batch)
        for rows, allowed in zip(results, self.plain_ranges, strict=True):
            allowed.require("What the model computes from its plain inputs", rows, RECALIBRATE)
            if self.spec.parameters.scheme != "ckks":
                require_whole("What the model computes from its plain inputs", rows, self.spec.parameters.scheme)
        return results

    def _checked(self, key: Key, value: Any) -> tuple[CiphertextStore, Origin]:
        if not isinstance(value, EncryptedTensor):
            raise HemmError(
                f"{describe(key)} is not encrypted, but another input is. Pass them all through client.encrypt."
            )
        origin = value.origin
        if not isinstance(origin, Origin) or (origin.fingerprint, origin.key) != (self.spec.fingerprint, key):
            raise HemmError(
                f"{describe(key)}, of shape {tuple(value.shape)}, was not encrypted as this input of this model, which "
                f"expects {self.interface.encrypted[key]}. Pass what hemm.Client(model.spec).encrypt gives, unchanged."
            )
        if origin.claimed and not is_as_encrypted(value, origin, self.spec):
            raise HemmError(
                f"{describe(key)} claims to be encrypted for this model, but its layout or its keys are not those of "
                "the model's spec. Encrypt it again with hemm.Client(model.spec)."
            )
        return value.store, origin


@dataclass(frozen=True, eq=False)
class Executor(Runner):
    """Runs a program on slots."""

    decisions: Decisions
    cache: PlaintextCache
    vault: Vault | None = None

    def run(
        self,
        values: Mapping[Key, Any],
        progress: Callable[[Step], object] | None,
        watch: Callable[[int, EncryptedTensor], object] | None = None,
    ) -> Any:
        """`watch` gets the number of each value that is computed, and its rows, which decrypt whatever their size."""
        interface = self.interface
        stores, origins = zip(*(self._checked(key, values[key]) for key in interface.encrypted), strict=True)
        evaluator, position = stores[0].evaluator, origins[0].packing
        for holder in (*stores, self.vault or stores[0]):
            evaluator.require_same_keys(holder.evaluator)
        tensors = self._plain_tensors(values) | {key: values[key] for key in interface.encrypted}
        batch = common_batch(interface.arrangements, tensors)
        if any(origin.packing != position for origin in origins):
            raise HemmError("The inputs lie in different packings. Encrypt them in one call of client.encrypt.")
        machine, program = self._machine(evaluator, position), self.decisions.packings[position].program

        inputs: list[Value] = [store.ciphertexts for store in stores]
        inputs += [
            self._joined(machine, position, *item) for item in enumerate(self._plain_rows(tensors, batch), len(stores))
        ]
        steps, rows = self.plan.schedules[position].steps, stores[0].rows

        def viewed(value: int, x: Ciphertexts, bound: float) -> View:
            tiling, unit = machine.tilings[value], program.units[value]
            store = CiphertextStore(evaluator, x, rows, tiling.size, unit, bound / unit, junk=tiling.junk)
            return View(store, torch.arange(rows.number)[:, None] * tiling.size + torch.from_numpy(tiling.places))

        def done(step: int, _: object, x: Ciphertexts) -> None:
            if watch:
                watch(len(inputs) + step, EncryptedTensor(viewed(len(inputs) + step, x, np.inf), torch.float64))
            if progress:
                progress(steps[step])

        results = zip(program.outputs, program.run(machine, inputs, done), self.decisions.bounds[position], strict=True)
        outputs = [
            EncryptedTensor(viewed(*result).rearranged(partial(output.shaped, batch=batch)), output.dtype)
            for output, result in zip(interface.outputs, results, strict=True)
        ]
        return interface.assemble(outputs)

    def with_encrypted_weights(self, evaluator: Evaluator) -> Executor:
        """A run of each packing fills the vault. The result is then prepared anew from programs without weights."""
        vault, packings = Vault(evaluator), self.decisions.packings
        filling = replace(self, vault=vault)
        for position, packing in enumerate(packings):
            machine = filling._machine(evaluator, position)
            zeros = (np.zeros((1, features)) for features in packing.program.input_features)
            packing.program.run(
                machine, [self._joined(machine, position, *x) for x in enumerate(zeros)], lambda *_: None
            )
        vault.sealed = True
        # The old packer remembers the programs that it has priced.
        packer = replace(self.decisions.packer)
        blank = [packer.pack(packing.blueprint, packing.program.blank()) for packing in packings]
        decisions = replace(self.decisions, packer=packer, packings=blank)
        return replace(filling, decisions=decisions, cache=PlaintextCache(self.cache.budget))

    def graph_inputs(self, values: Mapping[Key, Any]) -> list[Floats]:
        if self.vault:
            raise HemmError("This model's weights are encrypted, so it runs only on encrypted inputs. Encrypt them.")
        return super().graph_inputs(values)

    def emulate(self, values: Mapping[Key, Any], *, noisy: bool) -> Any:
        interface, inputs = self.interface, self.graph_inputs(values)
        batch = len(inputs[0]) // interface.lead.rows_for(1)
        emulator = Emulator(
            self.decisions.packings[0].program,
            self.spec.parameters,
            self.decisions.backend.traits,
            np.random.default_rng() if noisy and self.spec.parameters.scheme == "ckks" else None,
            encrypted_weights=self.decisions.packer.encrypted_weights,
        )
        results = zip(interface.outputs, emulator(inputs, check_ranges=True), strict=True)
        return interface.assemble(
            [decrypted_as(output.shaped(torch.from_numpy(rows), batch), output.dtype) for output, rows in results]
        )

    def _machine(self, evaluator: Evaluator, position: int) -> Machine:
        return self.decisions.packings[position].machine(evaluator, Constants(self.cache, self.vault, (position,)))

    def _joined(self, machine: Machine, position: int, value: int, rows: Floats) -> Value:
        """Plain rows join under the client's public key, and are then like any other input."""
        program = self.decisions.packings[position].program
        scaled = rows / program.units[value]
        if value in program.clear_inputs:
            return scaled
        return machine.evaluator.encrypt(machine.tilings[value].pack(scaled), program.depth)
