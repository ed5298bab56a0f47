import sys

import hemm_torch as hemm
from examples.mnist.demo import run_demo
from examples.mnist.image_file import UnusableImageError
from examples.mnist.options import parse_options

try:
    run_demo(parse_options())
except (hemm.HemmError, UnusableImageError, OSError) as error:
    sys.exit(f"error: {error}")
