"""How much of a process's memory is its own. To tell, the kernel has to walk its page tables.

It holds the process's mmap lock meanwhile, for about 10 ms a GB, and the process cannot map or unmap memory
or fork until that ends. So a large process is not walked whole.
"""

import os
import struct
from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

from forksafe_prof._base.procfs import PAGE_BYTES

LARGEST_WALKED_BYTES = 10**9
_PLACES, _LEAST_PLACES, _MOST_PLACES = 1000, 100, 8000
_RUN = struct.Struct("8Q")  # the entries of /proc/PID/pagemap that are read at each place
_PRESENT, _FILE_OR_SHARED, _EXCLUSIVE = 1 << 63, 1 << 61, 1 << 56
_GOLDEN_RATIO = 0.6180339887498949


class Sizes(NamedTuple):
    resident: int
    private: int
    proportional: int  # 0 if `private` is an estimate


def read_sizes(pid: int, resident: int, anonymous: int) -> Sizes | None:
    """None if it has ended, or the kernel does not tell us."""
    try:
        if resident <= LARGEST_WALKED_BYTES:
            return _walk(pid)
        share = _exclusive_share(pid)
    except (OSError, ValueError, KeyError, IndexError, struct.error):
        return None
    return None if share is None else Sizes(resident, round(share * anonymous), 0)


def _walk(pid: int) -> Sizes:
    with open(f"/proc/{pid}/smaps_rollup", "rb") as file:  # `core.read_file` would block with the GIL held
        lines = file.read().splitlines()[1:]
    sizes = {words[0]: int(words[1]) * 1024 for words in map(bytes.split, lines)}
    return Sizes(sizes[b"Rss:"], sizes[b"Private_Clean:"] + sizes[b"Private_Dirty:"], sizes[b"Pss:"])


def _exclusive_share(pid: int) -> float | None:
    """Of its anonymous pages, the share that no other process maps, from a few pages at many places."""
    starts, lengths = [], []
    with open(f"/proc/{pid}/maps", "rb") as file:
        for line in file:
            addresses, _, rest = line.partition(b" ")
            if rest.startswith(b"rw-p"):
                start, end = (int(address, 16) // PAGE_BYTES for address in addresses.split(b"-"))
                starts.append(start)
                lengths.append(end - start)
    before = [0, *accumulate(lengths)]
    places = pages = exclusive = 0
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as file:
        # Multiples of the golden ratio are spread evenly wherever we stop, and follow no stride in the data.
        for number in range(_MOST_PLACES):
            position = int(number * _GOLDEN_RATIO % 1 * before[-1])
            index = bisect_right(before, position) - 1
            run = os.pread(file.fileno(), _RUN.size, 8 * (starts[index] + position - before[index]))
            if found := [e for e in _RUN.unpack(run) if e & (_PRESENT | _FILE_OR_SHARED) == _PRESENT]:
                places, pages = places + 1, pages + len(found)
                exclusive += sum(1 for entry in found if entry & _EXCLUSIVE)
                if places == _PLACES:
                    break
    return exclusive / pages if places >= _LEAST_PLACES else None
