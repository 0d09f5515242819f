"""Fetch what the GPU tests check against: `python -m tests.worker.collectors.gpu.fetch`.

That is libcupti and the headers of CUDA 12 and 13, HolisticTraceAnalysis without JupyterLab, and, if
micromamba is here, the driver's user-mode library.
"""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

CACHE = Path(__file__).parents[4] / ".cache/gpu"
NVIDIA = CACHE / "cuda-12.8-13.0"
DRIVER = CACHE / "driver-595"
HTA = CACHE / f"hta-0.5-{sysconfig.get_config_var('SOABI')}"

_WHEELS = [
    "nvidia-cuda-cupti-cu12==12.8.90",
    "nvidia-cuda-runtime-cu12==12.8.90",
    "nvidia-cuda-cupti==13.0.85",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-crt==13.0.88",
]
_PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def _fetch_nvidia(folder):
    subprocess.run(
        [*_PIP, "download", "--no-deps", "--only-binary=:all:", "-d", folder, *_WHEELS], check=True
    )
    for path in list(folder.glob("*.whl")):
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(folder, [n for n in wheel.namelist() if "/include/" in n or "/libcupti." in n])
        path.unlink()


def _fetch_hta(folder):
    install = [*_PIP, "install", "--no-compile", "--no-warn-conflicts", "--target", folder]
    subprocess.run([*install, "pandas<4", "plotly<7", "networkx", "pyyaml"], check=True)
    subprocess.run([*install, "--no-deps", "HolisticTraceAnalysis==0.5.0"], check=True)


def _fetch_driver(folder):
    prefix, package = folder.with_name("prefix"), "cuda-compat-impl=595.45.04"
    subprocess.run(
        ["micromamba", "create", "-qy", "--no-deps", "-c", "conda-forge", "-p", prefix, package], check=True
    )
    folder.mkdir()
    shutil.copy(prefix / "cuda-compat/libcuda.so.1", folder)


def fetch():
    CACHE.mkdir(parents=True, exist_ok=True)
    parts = {NVIDIA: _fetch_nvidia, HTA: _fetch_hta} | (
        {DRIVER: _fetch_driver} if shutil.which("micromamba") else {}
    )
    for target, fill in parts.items():
        if not target.is_dir():
            # Beside the target and renamed, so that an interrupted fetch never looks finished.
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                fill(Path(scratch, "new"))
                Path(scratch, "new").rename(target)


if __name__ == "__main__":
    fetch()
