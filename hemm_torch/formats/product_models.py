"""The schema of a model that is one product in a coefficient format."""

from typing import Any

from hemm_torch.backends.coefficients.gemm import Gemm
from hemm_torch.compiler.product_executor import Preparations, ProductExecutor
from hemm_torch.compiler.single_product import SingleProduct, Source
from hemm_torch.compiler.spec import ProductSpec
from hemm_torch.core.errors import HemmError
from hemm_torch.formats.arrays import FLOAT_VECTOR, FLOATS, with_axes
from hemm_torch.formats.codec import (
    BOOL,
    COUNT,
    FINITE,
    POSITIVE,
    REAL,
    TEXT,
    fields,
    many,
    one_of,
    optional,
    record,
    row,
    whole,
)
from hemm_torch.formats.container import require
from hemm_torch.formats.document import Reader, Writer
from hemm_torch.formats.layouts import POWER_OF_TWO, WINDOW
from hemm_torch.formats.parameters import FAMILY, RING_DEGREE
from hemm_torch.formats.programs import NAMES
from hemm_torch.formats.routines import PRODUCT_SHAPE, SIDE
from hemm_torch.kernels.matmul.blas.mlwe import Mlwe
from hemm_torch.kernels.matmul.blas.precomputed import Precomputed
from hemm_torch.kernels.matmul.blas.problem import Factor, NoPrimes, Problem, Ring
from hemm_torch.kernels.matmul.blas.rgsw import ExternalProduct
from hemm_torch.kernels.matmul.blas.shared_a import SharedPart
from hemm_torch.kernels.matmul.blas.transpose import Transpose, WithWeights
from hemm_torch.kernels.matmul.blas.weights import SharedSecret

_FACTOR = record(Factor, side=SIDE, magnitude=POSITIVE, norm=POSITIVE)
_PROBLEM = record(
    Problem,
    shape=PRODUCT_SHAPE,
    left=_FACTOR,
    right=_FACTOR,
    span=POSITIVE,
    deviation=POSITIVE,
    rlwe_only=BOOL,
    mirrored=BOOL,
)
_LIMBS = whole(1, 16)
_HEAD = {
    "problem": _PROBLEM,
    "ring": record(Ring, degree=RING_DEGREE, limit=whole(1, 4096)),
    "limbs": _LIMBS,
    "boost": whole(0, 200),
}
_WEIGHTS = {**_HEAD, "truncated": row(BOOL, BOOL)}
_ALGORITHM = one_of(
    {
        "blas": record(SharedSecret, **_WEIGHTS),
        "blas-shared-a": record(SharedPart, **_WEIGHTS, group=FAMILY),
        "blas-mlwe": record(Mlwe, **_WEIGHTS, rank=POWER_OF_TWO),
        "blas-precomputed": record(Precomputed, **_WEIGHTS),
        "blas-transpose": record(Transpose, **_HEAD, result_limbs=_LIMBS, three_keys=BOOL),
        "blas-transpose-weights": record(WithWeights, **_WEIGHTS, three_keys=BOOL),
        "blas-rgsw": record(ExternalProduct, **_HEAD, three_keys=BOOL),
    }
)
_PRODUCT = record(
    SingleProduct,
    names=NAMES,
    sources=many(record(Source, position=COUNT, window=WINDOW), least=1, most=2),
    weights=optional(with_axes(FLOATS, 2)),
    result=WINDOW,
    factor=FINITE,
    bias=FLOAT_VECTOR,
)
_MODEL = fields(product=_PRODUCT, algorithm=_ALGORITHM, bound=POSITIVE, device=optional(TEXT), cache_bytes=REAL)


def write_product(executor: ProductExecutor, writer: Writer) -> Any:
    settings = {"device": executor.gemm.device, "cache_bytes": executor.preparations.budget}
    return _MODEL.write({**vars(executor), **settings}, writer)


def read_product(data: Any, reader: Reader, common: dict[str, Any]) -> ProductExecutor:
    product, algorithm, bound, device, budget = _MODEL.read(data, reader).values()
    spec, inputs = common["spec"], len(common["spec"].inputs) + len(common["plain_ranges"])
    require(isinstance(spec, ProductSpec), "its spec is not for one product")
    require(len(product.sources) + (product.weights is not None) == 2, "its product has not two factors")
    require(all(source.position < inputs for source in product.sources), "a factor is no input")
    require(product.factor and len(product.bias) in (1, product.result.features), "its factor or bias is amiss")
    # The primes and scales follow from the problem, and must come out as the clients' keys have them.
    try:
        formats = [x for x in algorithm.formats[:2] if x]
        same = algorithm.parameters == spec.parameters
    except NoPrimes:
        formats, same = [], False
    if not same or not all(layout.format in formats for layouts in spec.layouts.values() for layout in layouts):
        raise HemmError("Its algorithm now takes other primes or scales than its spec. Convert the model again.")
    return ProductExecutor(
        **common,
        product=product,
        algorithm=algorithm,
        bound=bound,
        gemm=Gemm(device),
        preparations=Preparations(budget),
    )
