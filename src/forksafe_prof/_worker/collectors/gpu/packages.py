"""The one place where a worker imports: cuda-python, once, and only in a process that uses CUDA.

The import takes longer than any fork deadline. So forks do not wait for its thread, and a child that is
forked halfway through removes the half-imported modules.
"""

from __future__ import annotations

import os
import sys

from forksafe_prof._base.errors import describe
from forksafe_prof._native import core

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import PathFinder
    from typing import Any

    from forksafe_prof._base.fields import Fields
else:  # the same class, without importing importlib
    from _frozen_importlib_external import PathFinder

# Device properties: Kineto's name for each, which traces use, and the driver's.
_ATTRIBUTES = {
    "computeMajor": "COMPUTE_CAPABILITY_MAJOR",
    "computeMinor": "COMPUTE_CAPABILITY_MINOR",
    "maxThreadsPerBlock": "MAX_THREADS_PER_BLOCK",
    "maxThreadsPerMultiprocessor": "MAX_THREADS_PER_MULTIPROCESSOR",
    "regsPerBlock": "MAX_REGISTERS_PER_BLOCK",
    "warpSize": "WARP_SIZE",
    "sharedMemPerBlock": "MAX_SHARED_MEMORY_PER_BLOCK",
    "numSms": "MULTIPROCESSOR_COUNT",
    "regsPerMultiprocessor": "MAX_REGISTERS_PER_MULTIPROCESSOR",
    "sharedMemPerBlockOptin": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "sharedMemPerMultiprocessor": "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
}


def _import(name: str) -> Any:
    # The program may have a module or package of its own called cuda. Importing that would run its code.
    found = None if "cuda" in sys.modules else PathFinder.find_spec("cuda")
    if found and found.origin:  # a namespace package has none, and runs nothing
        part = name.split(".")[1]
        if not any(os.path.isdir(f"{folder}/{part}") for folder in found.submodule_search_locations or ()):
            raise ImportError(f"{found.origin} hides NVIDIA's cuda package")
    __import__(name)
    return sys.modules[name]


def _describe_devices() -> Fields:
    """None of these calls makes a context."""
    driver = _import("cuda.bindings.driver")

    def ask(function: str, *args: object) -> Any:
        status, answer = getattr(driver, function)(*args)
        if status:
            raise OSError(f"{function} failed with error {int(status)}")
        return answer

    fields: Fields = {}
    for index in range(ask("cuDeviceGetCount")):
        device = ask("cuDeviceGet", index)
        found = {"name": ask("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(errors="replace")}
        found["totalGlobalMem"] = ask("cuDeviceTotalMem", device)
        for key, name in _ATTRIBUTES.items():
            attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            found[key] = ask("cuDeviceGetAttribute", attribute, device)
        fields |= {f"gpu.device.{index}.{key}": str(value) for key, value in found.items()}
    return fields


class Packages:
    def __init__(self) -> None:
        self.devices: Fields = {}
        self.failure = ""
        self.is_in_progress = False
        # There is one import at most. If two threads race to start it, `setdefault` picks the winner.
        self._runs: dict[None, Callable[[], None]] = {}
        self._thread_key = 0

    def load(self, needs_cupti: bool, on_progress: Callable[[bool], None]) -> None:
        """Never waits. `on_progress` is called on the loading thread, with True if it has found CUPTI."""

        def find_cupti() -> None:
            _import("cuda.pathfinder").load_nvidia_dynamic_lib("cupti")
            on_progress(True)

        def run() -> None:
            self._thread_key = core.thread_key()
            self.is_in_progress = True
            with core.span("fsprof: load cuda-python"):
                if needs_cupti:
                    self._attempt(find_cupti)
                self._attempt(lambda: self.devices.update(_describe_devices()))
            self.is_in_progress = False
            on_progress(False)

        # The program may still be inside cuInit.
        if not self._runs and core.gpu_is_initialised() and self._runs.setdefault(None, run) is run:
            self._attempt(lambda: core.start_import_thread(run))

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:
            self.failure = describe(error).partition("\n")[0]

    def wait(self, deadline_ns: int) -> None:
        if self._runs:
            core.join_import_thread(deadline_ns)

    def reset_in_child(self) -> None:
        """Forgets the half-imported modules. An import of one would wait for ever for the lost thread."""
        locks = sys.modules["_frozen_importlib"]._module_locks if self.is_in_progress else {}
        for name, weak in locks.copy().items():
            if getattr(weak(), "owner", None) == self._thread_key:
                del locks[name]
                if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                    del sys.modules[name]
