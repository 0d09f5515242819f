"""Builds preload.c."""

import subprocess
from pathlib import Path


def build(folder: Path) -> Path:
    """Returns the value for LD_PRELOAD."""
    library, source = folder / "preload.so", Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return library
