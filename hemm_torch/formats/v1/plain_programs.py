"""The schema of a program that runs in the clear."""

import torch
from torch.utils._pytree import tree_leaves

from hemm_torch.core import HemmError
from hemm_torch.formats.arrays import DTYPE, TENSOR
from hemm_torch.formats.codec import COUNT, SIZE, TEXT, many, mapping, named, record, row
from hemm_torch.formats.container import require
from hemm_torch.formats.v1.layouts import ARRANGEMENT
from hemm_torch.formats.v1.operators import is_allowed
from hemm_torch.formats.v1.structures import KEY, structure
from hemm_torch.model.plain_program import PlainProgram, Register


def _allowed(name: str) -> str:
    if not is_allowed(name):
        raise HemmError(
            f"The model applies {name[:60]} to an input in the clear, which a file may not do. Apply it before the "
            "call, and pass the result as the input."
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
PLAIN_PROGRAM = record(
    PlainProgram,
    inputs=mapping(KEY, ARRANGEMENT),
    batch=SIZE,
    calls=many(row(TEXT.through(_allowed, _allowed), _ARGUMENTS), list),
    results=many(COUNT, list),
    registers=COUNT,
).checked(_check_plain_program)
