"""Thins a spool's details in rounds of arbitrary size, and holds its trace against that of the whole."""

import random
import re
import shutil
from collections import Counter, defaultdict
from itertools import groupby
from pathlib import Path

from forksafe_prof._spool import layout
from forksafe_prof._spool.segments import Segment, segment_files
from forksafe_prof._thinning import details
from tests.support import Trace
from tests.worker.collectors.gpu.made_up import export

_NOT_DETAILS = ("python_sample", "python_state", "native_state", "fsprof", "handoff")
# Both are numbered as they are written. A CUDA call names its thread only if it is not on that thread's row.
_OF_THE_EXPORT = ("External id", "correlation", "thread")


def size_of(records):
    return sum(layout.RECORD.size + len(record[3]) for record in records)


def in_rounds(writer, records, most_bytes, rounds, seed=1):
    edges = sorted(random.Random(seed).choices(range(len(records) + 1), k=rounds - 1))
    kept = []
    for start, end in zip([0, *edges], [*edges, len(records)], strict=True):
        kept = details.thin(writer, iter(kept + records[start:end]), most_bytes)
        assert not any(len(record[3]) % 8 for record in kept)
    return kept


def rewrite(spool, change):
    """`change` gets each writer's number and records. What it returns goes in the first segment."""
    for files in segment_files(str(spool)).values():
        for writer, of_writer in groupby(files, lambda file: file.writer):
            if not details.is_thinnable(writer):
                continue
            contents = {Path(file.path): Path(file.path).read_bytes() for file in of_writer}
            records = change(writer, [r for data in contents.values() for r in Segment(data).records()])
            for path, data in contents.items():
                packed = b"".join(
                    layout.RECORD.pack(layout.RECORD.size + len(body) << 8 | kind, thread, time_ns) + body
                    for kind, thread, time_ns, body in records
                )
                header = list(layout.SEGMENT.unpack_from(data))
                header[8] = layout.SEGMENT.size + len(packed)
                path.unlink()
                path.write_bytes(layout.SEGMENT.pack(*header) + packed)
                records = []


class Comparison:
    """The last `spared` of each writer's records are not thinned."""

    def __init__(self, spool, most_bytes, rounds=12, spared=0.0, seed=1):
        folder = spool.parent / f"thinned-{most_bytes}-{rounds}-{seed}"
        shutil.copytree(spool, folder / spool.name)
        self.sizes = []

        def thin(writer, records):
            count = len(records) - int(spared * len(records))
            kept = in_rounds(writer, records[:count], most_bytes, rounds, seed)
            self.sizes.append(size_of(kept))
            return kept + records[count:]

        export(folder / spool.name, folder / "whole.json")
        rewrite(folder / spool.name, thin)
        export(folder / spool.name, folder / "thinned.json")
        self.whole, self.thinned = Trace(folder / "whole.json"), Trace(folder / "thinned.json")
        self.slices = [e for e in self.thinned.events if e.get("name", "").startswith("left out: ")]
        self.left_out = {(e["args"]["cat"], e["args"]["name"]): e["args"] for e in self.slices}

    def check(self):
        whole, kept = _details(self.whole), _details(self.thinned)
        assert not kept - whole
        counted = {(e["pid"], e["args"]["cat"], e["args"]["name"]): e for e in self.slices}
        assert len(counted) == len(self.slices)
        lost = defaultdict(list)
        for pid, category, name, start_ns, length_ns, *_ in (whole - kept).elements():
            name = re.sub(r"^ProfilerStep#\d+", "ProfilerStep", name)
            entry = counted.get((pid, category, name)) or counted[pid, category, "(other)"]
            assert length_ns < _ns(entry["args"]["shorter_than_us"])
            assert _ns(entry["ts"]) <= start_ns <= _ns(entry["ts"]) + _ns(entry["dur"]) - length_ns
            lost[_account(counted, pid, category, name)].append(length_ns)
        said = defaultdict(lambda: [0, 0])
        for key, entry in counted.items():
            said[_account(counted, *key)][0] += entry["args"]["count"]
            said[_account(counted, *key)][1] += _ns(entry["args"]["total_us"])
        assert said == {key: [len(lengths), sum(lengths)] for key, lengths in lost.items()}
        assert not _arrows(self.thinned) - _arrows(self.whole)
        for key in ("start_us", "end_us", "outcome", "dropped", "collectors", "role", "gpu_unknown_us"):
            assert _of_processes(self.thinned, key) == _of_processes(self.whole, key)
        return self


def _account(counted, pid, category, name):
    """Where there are others, some events of a name that has an entry may be among them."""
    return pid, category, "" if (pid, category, "(other)") in counted else name


def _of_processes(trace, key):
    return {pid: process.get(key) for pid, process in trace.processes.items()}


def _ns(time_us):
    return round(1000 * time_us)


def _details(trace):
    names = {e["pid"]: e["args"]["name"] for e in trace.find(name="process_name")}
    by_role = {process["role"]: pid for pid, process in trace.processes.items()}
    found = Counter()
    for event in trace.events:
        if event["ph"] in "XiC" and event.get("cat") not in _NOT_DETAILS:
            pid = (
                event["pid"]
                if event["pid"] in trace.processes
                else by_role[names[event["pid"]].split(" / ")[0]]
            )
            args = {key: value for key, value in event.get("args", {}).items() if key not in _OF_THE_EXPORT}
            times = _ns(event["ts"]), _ns(event.get("dur", 0))
            found[pid, event["cat"], event["name"], *times, repr(args)] += 1
    return found


def _arrows(trace):
    starts = {e["id"]: e for e in trace.events if e["ph"] == "s"}
    return Counter((e["cat"], starts[e["id"]]["ts"], e["ts"]) for e in trace.events if e["ph"] == "f")
