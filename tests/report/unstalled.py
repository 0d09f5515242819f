"""Takes the machine's stalls out of a real trace. To a report they are lost time like any other."""

import gzip
import json
import os
import threading
import time

from forksafe_prof._report import intervals
from tests.report.made_up import losses

_TICK_S = 0.01
_LEAST_NS = 100_000_000
_MOST_CORES = 8


class Stalls:
    """Notes when some core could not run a thread of this process, for the length of a `with` block.

    A host takes virtual cores away one at a time, which makes a straggler of any worker that was on it.
    """

    def __enter__(self):
        self._found, self._done = [], threading.Event()
        cores = sorted(os.sched_getaffinity(0))[:_MOST_CORES]
        self._threads = [threading.Thread(target=self._watch, args=[core, time.time_ns()]) for core in cores]
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exc_info):
        self._done.set()
        for thread in self._threads:
            thread.join()

    def _watch(self, core, before_ns):
        os.sched_setaffinity(0, [core])
        while True:
            is_done = self._done.wait(_TICK_S)
            if (now_ns := time.time_ns()) - before_ns > _LEAST_NS:
                self._found.append((before_ns, now_ns))
            if is_done:
                return
            before_ns = now_ns

    def cut_from(self, path):
        """Writes the trace without them beside the original, and returns the copy's path."""
        saved = path.read_bytes()
        data = json.loads(gzip.decompress(saved) if path.suffix == ".gz" else saved)
        base_ns = data["baseTimeNanoseconds"]
        stalls = [
            (max(start - base_ns, 0), end - base_ns) for start, end in intervals.union(sorted(self._found))
        ]

        print(
            "stalls cut, in seconds:", [(round(start / 1e9, 2), round(end / 1e9, 2)) for start, end in stalls]
        )

        def moved_ns(time_us):
            time_ns = round(1000 * time_us)
            return time_ns - sum(max(min(end, time_ns) - start, 0) for start, end in stalls)

        # A cut can give a caller and its callee equal times, and then the first in the file is the caller.
        data["traceEvents"].sort(key=lambda event: (event.get("ts", 0), -event.get("dur", 0)))
        for event in data["traceEvents"]:
            if "dur" in event:
                event["dur"] = (moved_ns(event["ts"] + event["dur"]) - moved_ns(event["ts"])) / 1000
        summaries = [data["fsprof"], *data["fsprof"]["processes"]] if "fsprof" in data else []
        for item in data["traceEvents"] + summaries:
            for key in ("ts", "start_us", "end_us", "duration_us"):
                if item.get(key):
                    item[key] = moved_ns(item[key]) / 1000
        copy = path.with_name(f"unstalled-{path.name.removesuffix('.gz')}")
        copy.write_text(json.dumps(data))
        return copy


def findings(lab, *paths):
    return own_losses(json.loads(lab.fsprof("report", "--json", *paths).stdout))


def own_losses(report):
    """Leaves out where the time goes, and that other tests kept the machine busy."""
    print("all findings:", [finding["title"] for finding in report["findings"]])  # shown if the test fails
    return [finding for finding in losses(report) if "busy with other work" not in finding["title"]]
