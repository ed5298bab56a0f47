import sys

import hemm_torch as hemm
from examples.pictures import UnusableImageError
from examples.vision.command import run_command

try:
    run_command()
except (hemm.HemmError, UnusableImageError, OSError) as error:
    sys.exit(f"error: {error}")
