"""The schema of a model: what its three kinds share."""

from collections.abc import Callable
from typing import Any

from hemm_torch.compiler.additive.executor import AdditiveExecutor
from hemm_torch.compiler.executor import Executor, Runner
from hemm_torch.compiler.model import EncryptedModel
from hemm_torch.compiler.product_executor import ProductExecutor
from hemm_torch.formats.additive_models import read_additive, write_additive
from hemm_torch.formats.arrays import DTYPE
from hemm_torch.formats.codec import AS_IT_IS, Codec, fields, many, mapping, named
from hemm_torch.formats.container import require
from hemm_torch.formats.document import Reader, Writer
from hemm_torch.formats.interfaces import INTERFACE
from hemm_torch.formats.plans import PLAN
from hemm_torch.formats.product_models import read_product, write_product
from hemm_torch.formats.slot_models import read_slots, write_slots
from hemm_torch.formats.specs import INTERVAL, SPEC
from hemm_torch.formats.structures import KEY

_RUNNERS: dict[type[Runner], tuple[Callable[..., Any], Callable[..., Runner]]] = {
    Executor: (write_slots, read_slots),
    ProductExecutor: (write_product, read_product),
    AdditiveExecutor: (write_additive, read_additive),
}
_MODEL = fields(
    runs_on=named({"slots": Executor, "coefficients": ProductExecutor, "circuits": AdditiveExecutor}),
    spec=SPEC,
    plan=PLAN,
    interface=INTERFACE,
    plain_ranges=many(INTERVAL, list),
    plain_dtypes=mapping(KEY, DTYPE),
    computation=AS_IT_IS,
)


def _write(model: EncryptedModel, writer: Writer) -> Any:
    model._require_unchanged()
    executor = model._executor
    data = _MODEL.write({**vars(executor), "runs_on": type(executor), "computation": None}, writer)
    return {**data, "computation": _RUNNERS[type(executor)][0](executor, writer)}


def _read(data: Any, reader: Reader) -> EncryptedModel:
    common = _MODEL.read(data, reader)
    kind, computation = common.pop("runs_on"), common.pop("computation")
    spec, interface = common["spec"], common["interface"]
    arrangements = {key: wanted.arrangement for key, wanted in spec.inputs.items()}
    require(arrangements == interface.encrypted, "its spec is for other inputs")
    require(common["plan"].parameters == spec.parameters, "its plan is for other parameters")
    require(tuple(common["plain_dtypes"]) == interface.signature.plain, "a plain input has no dtype")
    require(len(common["plain_ranges"]) == len(interface.tape.results), "a plain value has no range")
    return EncryptedModel(None, _RUNNERS[kind][1](computation, reader, common))


MODEL = Codec(_write, _read)
