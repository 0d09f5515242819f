"""Leaves out, in C, the GPU records that earlier rounds have already shown to be too short: nearly all."""

from itertools import compress
from struct import Struct

from forksafe_prof._native import core
from forksafe_prof._spool import layout
from forksafe_prof._spool.gpu_records import TRANSFER_KINDS, GpuNames, name_of_transfer
from forksafe_prof._spool.left_out import Entry, LeftOut, Name
from forksafe_prof._spool.segments import Record
from forksafe_prof._thinning.details.rules import least_length_ns

# As `core.drop_short_gpu_records` describes them.
_KEY = Struct("<BQHH")
_FIGURES = Struct("<7Q")


class _Figures(dict[bytes, bytearray]):
    def __init__(self, names: GpuNames, left_out: LeftOut) -> None:
        self._gpu_names = names
        self._left_out = left_out
        self.names: dict[bytes, Name] = {}

    def __missing__(self, key: bytes) -> bytearray:
        kind, name_key, *of_call = _KEY.unpack(key)
        is_launch = False
        if kind == layout.GPU_CALL:
            category, text, is_launch = self._gpu_names.of_call(name_key, *of_call)
        elif kind == layout.GPU_KERNEL:
            category, text = self._gpu_names.of_kernel(name_key)
        else:
            category, text = name_of_transfer(*TRANSFER_KINDS.unpack_from(key, 1))
        name = self.names[key] = category, text
        # More of a graph's work may be coming, so its launch is not for C to judge.
        level = 0 if text.endswith("GraphLaunch") else self._left_out.entries.get(name, Entry()).level
        self[key] = bytearray(_FIGURES.pack(0, 0, 0, 0, 0, min(least_length_ns(level), 2**63), is_launch))
        return self[key]


def drop_short(records: list[Record], names: GpuNames, left_out: LeftOut) -> list[Record]:
    figures = _Figures(names, left_out)
    stays = core.drop_short_gpu_records(tuple(records), figures)
    for key, packed in figures.items():
        if (sums := _FIGURES.unpack(packed)[:5])[0]:
            left_out.count(figures.names[key], *sums)
    return list(compress(records, stays))
