"""What every other package builds on: errors, parameters, intervals, arrays and counts."""

from hemm_torch.core.counts import Counts, Work, combination_counts
from hemm_torch.core.display import duration, size, table
from hemm_torch.core.errors import HemmError, InvalidIR, OutOfRange, UnsupportedError, require_choice
from hemm_torch.core.exact import BfvParameters, BgvParameters, ExactParameters, Integers
from hemm_torch.core.interval import LARGEST, RECALIBRATE, Interval
from hemm_torch.core.machine import machine_bytes
from hemm_torch.core.observation import observed
from hemm_torch.core.parameters import MODULUS_LIMITS, BootstrapParameters, Parameters, find_primes
from hemm_torch.core.sparse import EMPTY, Floats, Indices, Matrix, distinct, within
from hemm_torch.core.traits import Traits
