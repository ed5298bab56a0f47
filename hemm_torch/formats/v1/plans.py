"""The schema of the plan that users read."""

from hemm_torch.core import Counts
from hemm_torch.formats.codec import BOOL, COUNT, REAL, TEXT, many, optional, record, row
from hemm_torch.formats.v1.parameters import LEVEL, PARAMETERS
from hemm_torch.formats.v1.specs import BACKEND, INTERVAL
from hemm_torch.model.plan import Plan, Quantization, Schedule, Step

_COUNTED = """
    rotations multiplications plain_multiplications scalar_multiplications relinearizations rescales decompositions
    divisions additions encodings encryptions decryptions
"""
_STEP = record(
    Step,
    {"checked": None},
    name=TEXT,
    folded=many(TEXT).or_else(()),
    shape=many(COUNT, least=2, most=4),
    algorithm=optional(TEXT),
    degree=optional(COUNT),
    layout=TEXT,
    levels=row(LEVEL, LEVEL),
    counts=record(Counts, **dict.fromkeys(_COUNTED.split(), COUNT.or_else(0))),
    seconds=REAL,
    range=INTERVAL,
    proved=BOOL,
    variant=TEXT.or_else(""),
    operations=COUNT.or_else(0),
    gap=optional(REAL),
)
_SCHEDULE = record(
    Schedule, lanes=COUNT, steps=many(_STEP, list), client_seconds=REAL, bytes_up=COUNT, bytes_down=COUNT
)
PLAN = record(
    Plan,
    backend=BACKEND,
    parameters=PARAMETERS,
    schedules=many(_SCHEDULE, list, least=1),
    rotation_keys=COUNT,
    key_bytes=COUNT,
    quantization=optional(record(Quantization, bits=COUNT, error=REAL)),
    peak_bytes=optional(COUNT),
)
