"""The peers' own environment, which they need because Orion pins an old SciPy."""

import subprocess
import sys
from pathlib import Path

REQUIREMENTS = ["orion-fhe==1.0.2", "tenseal>=0.3.16"]


def ensure_environment(directory: Path) -> Path:
    """The Python of the environment in `directory`, made or completed if need be."""
    python = directory / "bin" / "python"
    uv = [sys.executable, "-m", "uv", "--quiet"]
    if not python.exists():
        print(f"Installing the peers into {directory}", file=sys.stderr)
        subprocess.run([*uv, "venv", "--python", sys.executable, str(directory)], check=True)
    subprocess.run([*uv, "pip", "install", "--python", str(python), *REQUIREMENTS], check=True)
    return python
