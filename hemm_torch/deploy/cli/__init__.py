"""The `hemm-torch` command."""

from hemm_torch.deploy.cli.entry import main

__all__ = ["main"]
