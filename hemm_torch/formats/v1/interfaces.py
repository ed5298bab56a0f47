"""The schema of how a model is called, with the program of what it computes from its plain inputs."""

import torch
from torch.utils._pytree import tree_leaves

from hemm_torch.core import HemmError
from hemm_torch.formats.arrays import DTYPE, INDEX_VECTOR, SHAPE, TENSOR
from hemm_torch.formats.codec import COUNT, SIZE, TEXT, many, mapping, named, optional, record, row
from hemm_torch.formats.container import require
from hemm_torch.formats.v1.layouts import ARRANGEMENT
from hemm_torch.formats.v1.operators import is_allowed
from hemm_torch.formats.v1.specs import SIGNATURE
from hemm_torch.formats.v1.structures import KEY, structure
from hemm_torch.model.interface import Interface, Output
from hemm_torch.model.plain_program import PlainProgram, Register


def _allowed(name: str) -> str:
    if not is_allowed(name):
        raise HemmError(
            f"The model applies {name[:60]} to a plain input, which a file may not do. Apply it before the call, and "
            "pass the result as the plain input."
        )
    return name


def _check_plain_program(plain_program: PlainProgram) -> None:
    read = [
        leaf.number
        for _, arguments in plain_program.calls
        for leaf in tree_leaves(arguments)
        if isinstance(leaf, Register)
    ]
    require(
        all(number < plain_program.registers for number in (*read, *plain_program.results)),
        "it reads a register that is not there",
    )


def _check_interface(interface: Interface) -> None:
    signature = interface.signature
    require(tuple(interface.encrypted) == signature.encrypted, "its inputs are not those of its signature")
    require(
        tuple(interface.plain_program.inputs) == signature.plain,
        "its plain program has other inputs than its signature",
    )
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
_PLAIN_PROGRAM = record(
    PlainProgram,
    inputs=mapping(KEY, ARRANGEMENT),
    batch=SIZE,
    calls=many(row(TEXT.through(_allowed, _allowed), _ARGUMENTS), list),
    results=many(COUNT, list),
    registers=COUNT,
).checked(_check_plain_program)

_OUTPUT = record(
    Output, arrangement=ARRANGEMENT, columns=INDEX_VECTOR, dtype=DTYPE, single_shape=optional(SHAPE)
).checked(
    lambda output: require(len(output.columns) == output.arrangement.features, "an output does not fill its shape")
)
INTERFACE = record(
    Interface,
    signature=SIGNATURE,
    encrypted=mapping(KEY, ARRANGEMENT),
    plain_program=_PLAIN_PROGRAM,
    structure=structure({"output": (Output, _OUTPUT)}),
).checked(_check_interface)
