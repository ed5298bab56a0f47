import sys

import hemm_torch as hemm
from examples.llm_layers.command import run_command

# The processes of a server import this file too.
if __name__ == "__main__":
    try:
        run_command()
    except (hemm.HemmError, OSError) as error:
        sys.exit(f"error: {error}")
