import sys

import hemm_torch as hemm
from examples.mnist.demo import run_demo
from examples.mnist.options import parse_options
from examples.pictures import UnusableImageError

try:
    run_demo(parse_options())
except (hemm.HemmError, UnusableImageError, OSError) as error:
    sys.exit(f"error: {error}")
