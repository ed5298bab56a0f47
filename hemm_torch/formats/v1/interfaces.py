"""The schema of how a model is called."""

from hemm_torch.formats.arrays import DTYPE, INDEX_VECTOR, SHAPE
from hemm_torch.formats.codec import mapping, optional, record
from hemm_torch.formats.container import require
from hemm_torch.formats.v1.layouts import ARRANGEMENT
from hemm_torch.formats.v1.plain_programs import PLAIN_PROGRAM
from hemm_torch.formats.v1.specs import SIGNATURE
from hemm_torch.formats.v1.structures import KEY, structure
from hemm_torch.model.interface import Interface, Output


def _check_interface(interface: Interface) -> None:
    signature = interface.signature
    require(tuple(interface.encrypted) == signature.encrypted, "its inputs are not those of its signature")
    require(
        tuple(interface.plain_program.inputs) == signature.plain,
        "its plain program has other inputs than its signature",
    )
    require(interface.outputs, "it has no output")


_OUTPUT = record(
    Output, arrangement=ARRANGEMENT, columns=INDEX_VECTOR, dtype=DTYPE, single_shape=optional(SHAPE)
).checked(
    lambda output: require(len(output.columns) == output.arrangement.features, "an output does not fill its shape")
)
INTERFACE = record(
    Interface,
    signature=SIGNATURE,
    encrypted=mapping(KEY, ARRANGEMENT),
    plain_program=PLAIN_PROGRAM,
    structure=structure({"output": (Output, _OUTPUT)}),
).checked(_check_interface)
