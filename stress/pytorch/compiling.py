"""Rounds of inductor's compile pool, while captures start and stop at random."""

import json
import re
from typing import Any

from stress import captures
from stress.arena import Arena
from stress.audit import Audit, Ledger

_IMPORT_S = 30
_LONGEST_WINDOW_S = 2.5  # a sidecar takes seconds to start, and most jobs should fall inside a window
_OPTIONS = ((), (), ("--ops",), ("--record-shapes",))


def run(arena: Arena, seed: str, count: int, plant: str | None) -> None:
    mode, windows = arena.tally.mode, []
    if mode != "off":
        arena.start_daemon()
    orders = json.dumps({"seed": seed, "count": count})
    # Otherwise a crash in the sidecar or a worker is reported to the null device.
    arena.start_job("compile_pool", orders, mode=mode, TORCHINDUCTOR_WORKER_SUPPRESS_LOGGING="0")
    arena.note_progress(_IMPORT_S)
    try:
        parent = arena.await_marker("warm")
        if mode != "off":
            series = captures.Captures(arena, seed, parent, captures.ENDINGS, _OPTIONS, _LONGEST_WINDOW_S)
            windows = series.windows
            while not arena.has("done"):
                series.take_one()
        arena.await_marker("done")
        arena.mark("leave")
        arena.finish_job()
    finally:
        ledger = Ledger(arena.folder / "ledger")
        ledger.count(arena.tally)
        arena.tally.counts.update(ledger.done)
    arena.check_output()
    arena.check_leftovers()
    for window in windows:
        JobAudit(ledger, window, arena.tally).run()


class JobAudit(Audit):
    """Each job's body is a numbered span. One that is owed must lie in a job span of a named worker."""

    def run(self) -> None:
        super().run()
        jobs = [event for event in self._all_events if event["name"] == "compile job"]
        for span in self._owed():
            if span.key == "parent":
                continue
            self._tally.counts["jobs_in_windows"] += 1
            where = f"{self._window.path.name}: {span}"
            for body in self._events.get((span.key, span.n), ()):
                role = self._processes[body["pid"]]["role"]
                if not re.fullmatch(r"compile worker \d+", role):
                    self._tally.miss("failed_captures", f"{where}: its worker is named {role!r}")
                if not any(_holds(job, body) for job in jobs):
                    self._tally.miss("lost_events", f"{where}: it is in no 'compile job' span")


def _holds(outer: dict[str, Any], inner: dict[str, Any]) -> bool:
    return outer["pid"] == inner["pid"] and 0 <= inner["ts"] - outer["ts"] <= outer["dur"]
