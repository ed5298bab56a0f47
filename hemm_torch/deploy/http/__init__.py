"""A model behind HTTP, and its clients. Only a running server imports the `server` extra."""

from hemm_torch.deploy.http.remote import RemoteModel, RemoteServer, connect
from hemm_torch.deploy.http.server import serve, serving

__all__ = ["RemoteModel", "RemoteServer", "connect", "serve", "serving"]
