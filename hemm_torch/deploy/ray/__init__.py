"""The implementation of `hemm_torch.ray`."""

from importlib.util import find_spec

from hemm_torch.core import HemmError

if find_spec("ray") is None:
    raise HemmError("hemm_torch.ray needs Ray. In a clone, run: pip install '.[ray]'")
