"""`python -m hemm_torch` is `hemm-torch`."""

import sys

from hemm_torch.deploy.cli import main

if __name__ == "__main__":
    sys.exit(main())
