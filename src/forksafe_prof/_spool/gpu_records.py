"""The bodies of GPU records, and the categories and names that Kineto gives to what they hold."""

import re
from functools import lru_cache
from struct import Struct

from forksafe_prof._native import core
from forksafe_prof._spool import bodies

# start, end, name, correlation, callback id, kind
CALL = Struct("<QQQIHH")
# start, end, graph node, device, context, stream, correlation, graph
WORK = Struct("<QQQIIIII4x")
# after the work: name, registers, shared memory, grid, block
KERNEL = Struct("<QII3I3I")
# after the work: bytes, kind, direction, the memories, and for a peer copy each end's device and context
TRANSFER = Struct("<QHHHHIIII")
TRANSFER_KINDS = Struct("<HHHH")  # the part of that which makes its name

LAUNCHES = re.compile("Launch|Memcpy|Memset")
PEER_COPY = 22

_SET, _DRIVER = 2, 4
_DIRECTIONS = ("Unknown", "HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP")
_MEMORIES = ("Unknown", "Pageable", "Pinned", "Device", "Array", "Managed", "Device Static", "Managed Static")
_VERSION_SUFFIX = re.compile(r"(_ptsz|_ptds|_v\d+)+$")


def _one_of(names: tuple[str, ...], index: int) -> str:
    return names[index if index < len(names) else 0]


@lru_cache(maxsize=1024)
def _about_call(name: str) -> tuple[str, bool]:
    return _VERSION_SUFFIX.sub("", name), bool(LAUNCHES.search(name))


class GpuNames:
    """Of one writer."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}

    def define(self, body: bytes) -> None:
        name = bodies.text_at(body, 8)[0]
        is_mangled = name.startswith("_Z") and "\0" not in name
        self._names[bodies.U64.unpack_from(body)[0]] = core.demangle(name) if is_mangled else name

    def of_call(self, key: int, callback_id: int, kind: int) -> tuple[str, str, bool]:
        """Its category and name, and whether it launches work."""
        name, is_launch = _about_call(self._names.get(key) or f"CUDA call {callback_id}")
        return "cuda_driver" if kind == _DRIVER else "cuda_runtime", name, is_launch

    def of_kernel(self, key: int) -> tuple[str, str]:
        return "kernel", self._names.get(key, "unnamed kernel")


def name_of_transfer(kind: int, direction: int, source: int, target: int) -> tuple[str, str]:
    if kind == _SET:
        return "gpu_memset", f"Memset ({_one_of(_MEMORIES, target)})"
    ends = f"{_one_of(_MEMORIES, source)} -> {_one_of(_MEMORIES, target)}"
    return "gpu_memcpy", f"Memcpy {_one_of(_DIRECTIONS, direction)} ({ends})"
