"""Where libcupti may be. _native/cupti/library.c searches these, once the program has started CUDA."""

import os
import sys

_IN_A_WHEEL = ("nvidia/cu13/lib", "nvidia/cuda_cupti/lib")
_IN_A_TOOLKIT = ("extras/CUPTI/lib64", "lib64", "lib")
_DEFAULT_PREFIX = "/usr/local"  # NVIDIA's installers put cuda, and cuda-12.8 and the like, here


def of_wheels() -> bytes:
    return _pack([path for path in sys.path if type(path) is str], _IN_A_WHEEL)


def of_toolkits() -> bytes:
    """Those that the environment points to come first."""
    roots = [os.environ.get(name, "") for name in ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")]
    roots.append(sys.base_prefix)  # a conda environment that was not activated
    # A cluster's `module load cuda` may add the toolkit's lib64, and not CUPTI's own folder.
    loader_folders = (folder.rstrip("/") for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    roots += [os.path.dirname(folder) for folder in loader_folders if folder.endswith("/lib64")]
    try:
        names = sorted(os.listdir(_DEFAULT_PREFIX))
    except OSError:
        names = []
    roots += [f"{_DEFAULT_PREFIX}/{name}" for name in names if name.startswith("cuda")]
    return _pack(roots, _IN_A_TOOLKIT)


def _pack(roots: list[str], folders: tuple[str, ...]) -> bytes:
    return b"".join(os.fsencode(f"{root}/{folder}\0") for root in roots if root for folder in folders)
