"""MLflow: automatic logging, and a model flavor. It needs the `mlflow` extra."""

from hemm_torch.deploy.mlflow.autolog import autolog, flush
from hemm_torch.deploy.mlflow.flavor import load_model, load_spec, log_model, save_model
from hemm_torch.deploy.mlflow.pyfunc import from_response, to_request

__all__ = ["autolog", "flush", "from_response", "load_model", "load_spec", "log_model", "save_model", "to_request"]
