"""Finds the Python of each environment. The peers need their own, because Orion pins an old SciPy."""

import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from experiments.harness.measurement import WorkFailedError
from experiments.harness.work import OPENFHE, PEERS

ROOT = Path(__file__).parents[2]
BUILT_OPENFHE = ROOT / ".venv-openfhe" / "bin" / "python"
_PEERS = ["orion-fhe==1.0.2", "tenseal>=0.3.16"]


@dataclass(frozen=True)
class Environments:
    openfhe_python: Path = BUILT_OPENFHE
    peer_python: Path | None = None
    output: Path = Path("outputs")
    """Without a `peer_python`, the peers are installed in this folder."""

    def python(self, environment: str) -> Path:
        """The path is not resolved, which would follow a link out of its environment."""
        if environment == PEERS:
            return (self.peer_python or _installed(self.output / "peers")).absolute()
        if environment == OPENFHE and not self.openfhe_python.is_file():
            raise WorkFailedError(
                f"There is no Python with OpenFHE at {self.openfhe_python}. "
                "`make test-openfhe` builds one, or name your own with --openfhe-python."
            )
        return self.openfhe_python.absolute() if environment == OPENFHE else Path(sys.executable)


@cache
def _installed(directory: Path) -> Path:
    python, uv = directory / "bin" / "python", [sys.executable, "-m", "uv", "--quiet"]
    if not python.exists():
        print(f"Installing the peers into {directory}", file=sys.stderr)
        subprocess.run([*uv, "venv", "--python", sys.executable, str(directory)], check=True)
    subprocess.run([*uv, "pip", "install", "--python", str(python), *_PEERS], check=True)
    return python
