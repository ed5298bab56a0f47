"""The implementation of `hemm_torch.mlflow`."""

import os
from importlib.util import find_spec

from hemm_torch.core import HemmError

if find_spec("mlflow") is None:
    raise HemmError("hemm_torch.mlflow needs MLflow. In a clone, run: pip install '.[mlflow]'")

# MLflow starts its telemetry when it is first imported.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
