"""Rounds of inductor's compile pool, while captures start and stop at random."""

import json
import re
from typing import Any

from stress import captures
from stress.audit import Audit, Ledger
from stress.supervisor import Supervisor

_LONGEST_WINDOW_S = 2.5  # a sidecar takes seconds to start, and most tasks should fall inside a window
_OPTIONS = ((), (), ("--ops",), ("--record-shapes",))


def run(supervisor: Supervisor, seed: str, count: int, plant: str | None) -> None:
    mode, windows = supervisor.tally.mode, []
    if mode != "off":
        supervisor.start_daemon()
    orders = json.dumps({"seed": seed, "count": count})
    # Otherwise a crash in the sidecar or a worker is reported to the null device.
    supervisor.start_job("compile_pool", orders, mode=mode, TORCHINDUCTOR_WORKER_SUPPRESS_LOGGING="0")
    try:
        parent = supervisor.await_marker("warm")
        if mode != "off":
            series = captures.CaptureSeries(
                supervisor, seed, parent, captures.ENDINGS, _OPTIONS, _LONGEST_WINDOW_S
            )
            windows = series.windows
            while not supervisor.has("done"):
                series.take_one()
        supervisor.await_marker("done")
        supervisor.mark("leave")
        supervisor.finish_job()
    finally:
        ledger = Ledger(supervisor.folder / "ledger")
        ledger.count(supervisor.tally)
        supervisor.tally.counts.update(ledger.done)
    supervisor.check_output()
    supervisor.check_leftovers()
    for window in windows:
        CompileAudit(ledger, window, supervisor.tally).run()


class CompileAudit(Audit):
    """Each task is a numbered span. One that is owed must lie in a "compile job" span of a named worker."""

    def run(self) -> None:
        super().run()
        outers = [event for event in self._all_events if event["name"] == "compile job"]
        for span in self._owed():
            if span.key == "parent":
                continue
            self._tally.counts["tasks_in_windows"] += 1
            where = f"{self._window.path.name}: {span}"
            for body in self._events.get((span.key, span.n), ()):
                role = self._processes[body["pid"]]["role"]
                if not re.fullmatch(r"compile worker \d+", role):
                    self._tally.miss("failed_captures", f"{where}: its worker is named {role!r}")
                if not any(_holds(outer, body) for outer in outers):
                    self._tally.miss("lost_events", f"{where}: it is in no 'compile job' span")


def _holds(outer: dict[str, Any], inner: dict[str, Any]) -> bool:
    return outer["pid"] == inner["pid"] and 0 <= inner["ts"] - outer["ts"] <= outer["dur"]
