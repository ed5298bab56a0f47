"""The schema of how a model is called, with the tape of what it computes from its plain inputs."""

import torch
from torch.utils._pytree import tree_leaves

from hemm_torch.compiler.tape import Register, Tape
from hemm_torch.compiler.tracing import Interface, Output
from hemm_torch.core.errors import HemmError
from hemm_torch.formats.arrays import DTYPE, INDEX_VECTOR, SHAPE, TENSOR
from hemm_torch.formats.codec import COUNT, SIZE, TEXT, many, mapping, named, optional, record, row
from hemm_torch.formats.container import require
from hemm_torch.formats.layouts import ARRANGEMENT
from hemm_torch.formats.operators import is_allowed
from hemm_torch.formats.specs import SIGNATURE
from hemm_torch.formats.structures import KEY, structure


def _allowed(name: str) -> str:
    if not is_allowed(name):
        raise HemmError(
            f"The model applies {name[:60]} to a plain input, which a file may not do. Apply it before the call, and "
            "pass the result as the plain input."
        )
    return name


def _check_tape(tape: Tape) -> None:
    read = [leaf.number for _, arguments in tape.calls for leaf in tree_leaves(arguments) if isinstance(leaf, Register)]
    require(all(number < tape.registers for number in (*read, *tape.results)), "it reads a register that is not there")


def _check_interface(interface: Interface) -> None:
    signature = interface.signature
    require(tuple(interface.encrypted) == signature.encrypted, "its inputs are not those of its signature")
    require(tuple(interface.tape.inputs) == signature.plain, "its tape has other inputs than its signature")
    require(interface.outputs, "it has no output")


_MEMORY_FORMATS = {
    "contiguous": torch.contiguous_format,
    "preserve": torch.preserve_format,
    "channels_last": torch.channels_last,
    "channels_last_3d": torch.channels_last_3d,
}
_ARGUMENTS = structure(
    {
        "register": (Register, COUNT.through(lambda register: register.number, Register)),
        "tensor": (torch.Tensor, TENSOR),
        "dtype": (torch.dtype, DTYPE),
        "device": (torch.device, named({"cpu": torch.device("cpu")})),
        "layout": (torch.layout, named({"strided": torch.strided})),
        "memory_format": (torch.memory_format, named(_MEMORY_FORMATS)),
    }
)
_TAPE = record(
    Tape,
    inputs=mapping(KEY, ARRANGEMENT),
    batch=SIZE,
    calls=many(row(TEXT.through(_allowed, _allowed), _ARGUMENTS), list),
    results=many(COUNT, list),
    registers=COUNT,
).checked(_check_tape)

_OUTPUT = record(
    Output, arrangement=ARRANGEMENT, columns=INDEX_VECTOR, dtype=DTYPE, single_shape=optional(SHAPE)
).checked(
    lambda output: require(len(output.columns) == output.arrangement.features, "an output does not fill its shape")
)
INTERFACE = record(
    Interface,
    signature=SIGNATURE,
    encrypted=mapping(KEY, ARRANGEMENT),
    tape=_TAPE,
    structure=structure({"output": (Output, _OUTPUT)}),
).checked(_check_interface)
