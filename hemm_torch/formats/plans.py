"""The schema of the plan that users read."""

from hemm_torch.compiler.additive.plan import AdditivePlan, AdditiveStep
from hemm_torch.compiler.plan import Plan, Quantization, Schedule, Step
from hemm_torch.core.counts import Counts
from hemm_torch.formats.codec import BOOL, COUNT, REAL, TEXT, many, one_of, optional, record, row
from hemm_torch.formats.parameters import LEVEL, PARAMETERS
from hemm_torch.formats.specs import BACKEND, INTERVAL

_COUNTED = (
    "rotations",
    "multiplications",
    "plain_multiplications",
    "scalar_multiplications",
    "relinearizations",
    "rescales",
    "decompositions",
    "divisions",
    "additions",
    "encodings",
    "encryptions",
    "decryptions",
)
_STEP_FIELDS = {
    "name": TEXT,
    "folded": many(TEXT).or_else(()),
    "shape": many(COUNT, least=2, most=4),
    "algorithm": optional(TEXT),
    "degree": optional(COUNT),
    "layout": TEXT,
    "levels": row(LEVEL, LEVEL),
    "counts": record(Counts, **dict.fromkeys(_COUNTED, COUNT.or_else(0))),
    "seconds": REAL,
    "range": INTERVAL,
    "proved": BOOL,
}
_STEP = one_of(
    {
        "step": record(Step, **_STEP_FIELDS),
        "additive": record(AdditiveStep, **_STEP_FIELDS, variant=TEXT, operations=COUNT),
    }
)
_SCHEDULE = record(
    Schedule, lanes=COUNT, steps=many(_STEP, list), client_seconds=REAL, bytes_up=COUNT, bytes_down=COUNT
)
_PLAN_FIELDS = {
    "backend": BACKEND,
    "parameters": PARAMETERS,
    "schedules": many(_SCHEDULE, list, least=1),
    "rotation_keys": COUNT,
    "key_bytes": COUNT,
    "quantization": optional(record(Quantization, bits=COUNT, error=REAL)),
    "peak_bytes": optional(COUNT).or_else(None),
}
PLAN = one_of({"plan": record(Plan, **_PLAN_FIELDS), "additive": record(AdditivePlan, **_PLAN_FIELDS)})
