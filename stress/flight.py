"""The flight recorder in a storm: snapshots compared with the ledger, and the bound on disk."""

import contextlib
import json
import shutil
import time
from collections import Counter
from pathlib import Path

from stress.audit import Ledger
from stress.supervisor import Supervisor

_BOUND_BYTES = 32_000_000  # far fewer rings than children, so that rings are reused all the time
_NEWEST_OWED = 3  # children whose rings cannot have been needed again by the end


class Snapshots:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._taken: list[tuple[Path, int]] = []  # each with a moment before it was asked for
        supervisor.configure(f'flight = "1h"\nflight_size = {_BOUND_BYTES}')

    def take_one(self) -> None:
        supervisor = self._supervisor
        path, asked_ns = supervisor.folder / f"snapshot{len(self._taken)}.json", time.monotonic_ns()
        if status := supervisor.finish(supervisor.fsprof("snapshot", "-o", path)):
            supervisor.tally.miss("failed_captures", f"{path.name}: the command exited {status}")
        else:
            self._taken.append((path, asked_ns))
        size = 0
        for file in (supervisor.home / "flight").iterdir():
            with contextlib.suppress(FileNotFoundError):
                size += file.stat().st_size
        supervisor.tally.miss("leaked_files", f"the rings take {size} bytes", int(size > _BOUND_BYTES))

    def audit(self, ledger: Ledger) -> None:
        """Once the job has ended. The last snapshot was taken after the last child had."""
        shutil.rmtree(self._supervisor.home / "flight")
        for index, (path, asked_ns) in enumerate(self._taken, 1):
            newest = list(ledger.children)[-_NEWEST_OWED:] if index == len(self._taken) else []
            self._audit_one(ledger, path, asked_ns, {"parent", *newest})

    def _audit_one(self, ledger: Ledger, path: Path, asked_ns: int, owing: set[str]) -> None:
        """A writer that shows at all owes all its committed spans, unless its ring says that it was full."""
        tally, trace = self._supervisor.tally, json.loads(path.read_bytes())
        tally.counts["snapshots"] += 1
        processes = {process["pid"]: process for process in trace["fsprof"]["processes"]}
        seen, excused = Counter[tuple[str, int]](), set[str]()
        for event in trace["traceEvents"]:
            if event.get("cat") == "user_annotation" and event["name"] == "numbered":
                name, process = (event["args"]["key"], event["args"]["n"]), processes[event["pid"]]
                seen[name] += 1
                (owing if process["collectors"]["flight"] == "ok" else excused).add(name[0])
                span = ledger.spans.get(name)
                if seen[name] > 1 or (span and span.pid != process["os_pid"]):
                    tally.miss("duplicated_events", f"{path.name}: {span}; the trace has {event}")
        for process in processes.values():
            is_garbled = process["dropped"] or "damaged" in process["reason"]
            tally.miss("failed_captures", f"{path.name}: {process}", int(bool(is_garbled)))
        for name, span in ledger.spans.items():
            if span.key in owing and span.key not in excused and span.ended_ns < asked_ns:
                tally.counts["committed_events"] += 1
                tally.miss(
                    "lost_events", f"{path.name}: {ledger.describe(span.key)}: {span}", int(not seen[name])
                )
