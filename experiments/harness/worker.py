"""The process that `run_apart` starts. It replaces a pickled function with its result, in the file that it is given."""

import pickle
import sys
from pathlib import Path

from experiments.harness.measurement import WorkFailedError

if __name__ == "__main__":
    file = Path(sys.argv[1])
    try:
        file.write_bytes(pickle.dumps(pickle.loads(file.read_bytes())()))
    except WorkFailedError as error:
        sys.exit(str(error))
