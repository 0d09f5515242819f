"""Builds the stand-in libcuda and libcupti. Run as a module with a FOLDER, it prints how to use them."""

import subprocess
import sys
from pathlib import Path

from tests.support import ROOT
from tests.worker.collectors.gpu.fetch import NVIDIA

HERE = Path(__file__).parent
WHEEL_FOLDERS = {12: "nvidia/cuda_cupti", 13: "nvidia/cu13"}


def real_cupti(cuda):
    return NVIDIA / WHEEL_FOLDERS[cuda] / f"lib/libcupti.so.{cuda}"


def compile_against(cuda, *arguments):
    # CUDA 13's folder comes last for 12 too, since only it has crt/.
    folders = [WHEEL_FOLDERS[cuda], *(["nvidia/cuda_runtime"] if cuda == 12 else []), WHEEL_FOLDERS[13]]
    includes = [f"-isystem{NVIDIA / folder}/include" for folder in folders]
    return subprocess.run(["gcc", "-Wall", *includes, *map(str, arguments)], capture_output=True, text=True)


class StandIns:
    """The driver is on the library path, and CUPTI is where its wheel would put it."""

    def __init__(self, folder, cuda):
        self.cuda = cuda
        self.driver = folder / "driver/libcuda.so.1"
        self.cupti = folder / "site" / WHEEL_FOLDERS[cuda] / f"lib/libcupti.so.{cuda}"
        self.env = {"LD_LIBRARY_PATH": str(self.driver.parent), "PYTHONPATH": f"{folder / 'site'}:{ROOT}"}
        self._build("stand_in_cuda.c", self.driver)
        self._build("stand_in_cupti.c", self.cupti, f'-DREAL_CUPTI="{real_cupti(cuda)}"', self.driver)

    def _build(self, source, target, *more):
        target.parent.mkdir(parents=True, exist_ok=True)
        shared = ("-shared", "-fPIC", "-pthread", f"-Wl,-soname,{target.name}")
        done = compile_against(self.cuda, *shared, "-o", target, HERE / source, *more, "-ldl")
        assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    print(*(f"{name}={value}" for name, value in StandIns(Path(sys.argv[1]).resolve(), 13).env.items()))
