import sys

import hemm_torch as hemm
from examples.llm_layers.command import run_command

try:
    run_command()
except (hemm.HemmError, OSError) as error:
    sys.exit(f"error: {error}")
