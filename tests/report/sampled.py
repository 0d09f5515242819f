"""Made-up samples of one process, written by the real export. Times are milliseconds."""

import time
from itertools import count

from forksafe_prof._export.results import ProcessResult
from forksafe_prof._export.samples import SampleExporter
from forksafe_prof._export.shown_stacks import ShownStacks
from forksafe_prof._export.sources import SourceExporter
from forksafe_prof._export.tracks import Tracks
from forksafe_prof._formats.conventions import FIRST_MADE_UP_ID, TRACE_VERSION
from forksafe_prof._formats.writing import open_writer
from forksafe_prof._report.top_functions import TopFunctions
from forksafe_prof._spool.sample import Sample, StackTree
from tests.report.made_up import FILES, report_of

MS = 1_000_000
PID = 7
FIRST_LINE = 1  # of every function
OWN_FOLDER = "/env/site-packages/forksafe_prof"
_FILES = FILES | {"collect": "/env/site-packages/polars/frame.py", "span": f"{OWN_FOLDER}/spans.py"}


class Sampled:
    def __init__(self, file="/job/train.py"):
        self.file = str(file)
        self.samples, self.names = [], {}
        self.top = TopFunctions()
        self._clocks = {}
        self._tree = StackTree()

    def add(self, stack, length, running=0, tid=PID, native=0, cut_at=0, cut=0, **more):
        """`stack` is as `outer:12;inner:3`, with the current lines. It follows the thread's last sample."""
        places = (frame.split(":") for frame in stack.split(";") if frame)
        frames = [((name, _FILES.get(name, self.file), FIRST_LINE), int(line)) for name, line in places]
        frames[cut_at:cut_at] = [(None, cut)] if cut else []
        sampled = self._tree.stack_of(frames)
        since = self._clocks.get(tid, 0)
        self._clocks[tid] = since + length
        times = since * MS, (since + length) * MS
        self.samples.append(Sample(tid, *times, sampled, running * MS, native_ns=native * MS, **more))
        return self

    def add_native(self, tid, name, length, running, **more):
        self.names[tid] = name
        return self.add("", length, running, tid, is_native=True, **more)

    def save(self, path, window=(0, 10**9), started_ns=None):
        """By default the program started after its file was last written."""
        with open_writer(str(path), {"baseTimeNanoseconds": 10**18, "host_name": "h"}, 0) as writer:
            tracks = Tracks(PID, PID, count(FIRST_MADE_UP_ID))
            tracks.thread_names |= self.names
            exporter = SampleExporter(
                writer, tracks, (window[0] * MS, window[1] * MS), self.top, ShownStacks()
            )
            exporter.stacks.hide(OWN_FOLDER)
            for sample in self.samples:
                exporter.add(sample)
            exporter.close()
            started_ns = time.time_ns() + 10**12 if started_ns is None else started_ns
            SourceExporter().write(writer, tracks.of_thread(PID), 0, exporter.files, started_ns)
            tracks.write_names(writer)
            writer.name_process(PID, "train.py")
            process = ProcessResult(PID, PID, 0, "h", role="train.py")
            process.cut_ns, process.torn_ns = exporter.cut_ns, exporter.torn_ns
            processes = [process.as_data()]
            writer.close({"fsprof": {"version": TRACE_VERSION, "hosts": [], "processes": processes}})
        return path

    def role(self, folder, **options):
        (role,) = report_of(self.save(folder / "t.json", **options))["roles"]
        return role


def busy_job(file="/job/train.py"):
    """One second with lines, waits of several kinds, a second thread and native threads."""
    job = Sampled(file)
    job.add("main:2;parse:5", 100, 100, holds_gil=True).add("main:2;parse:6", 300, 240, wait="core")
    job.add("main:3;load:8;SimpleQueue.get:90", 200, 10, wait="pipe", subject="pipe 41")
    job.add("main:4;query:10;collect:70", 400, 0, native=700, wait="lock")
    job.add("serve:12", 100, 0, 8, wait="gil", subject="MainThread").add("serve:13", 900, 0, 8, wait="socket")
    for tid in (20, 21):
        job.add_native(tid, f"polars-{tid}", 600, 0, wait="lock").add_native(tid, f"polars-{tid}", 400, 350)
    return job.add_native(22, "gloo", 1000, 100, wait="socket")
