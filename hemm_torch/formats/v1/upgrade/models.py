"""The document of a format-1 model, which had three kinds of computation."""

from collections.abc import Mapping
from typing import Any

from hemm_torch.formats.codec import AS_IT_IS, Codec, fields, named
from hemm_torch.formats.container import require
from hemm_torch.formats.document import Reader
from hemm_torch.formats.v1.upgrade.circuits import upgrade_circuits
from hemm_torch.formats.v1.upgrade.product import upgrade_product
from hemm_torch.formats.v1.upgrade.slots import upgrade_slots

_KINDS = {"slots": upgrade_slots, "coefficients": upgrade_product, "circuits": upgrade_circuits}


def upgraded(data: Any, reader: Reader, common: Mapping[str, Codec]) -> dict[str, Any]:
    """Returns the parts of a model in the current format. `common` has the codecs of those that have hardly changed."""
    require(type(data) is dict, "it is not an object")
    data["interface"]["plain_program"] = data["interface"].pop("tape")
    for typed in (data["plan"], *(step for schedule in data["plan"]["schedules"] for step in schedule["steps"])):
        del typed["type"]
    parts: dict[str, Any] = fields(runs_on=named(_KINDS), **common, computation=AS_IT_IS).read(data, reader)
    upgrade, computation = parts.pop("runs_on"), parts.pop("computation")
    defaults = {"cache_bytes": 0, "gemm_device": None, "encrypted_weights": None}
    return {**parts, **defaults, **upgrade(computation, reader, parts)}
