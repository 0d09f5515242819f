"""A spool that grows as a job's does, from made-up threads whose true times are known."""

import json
import os
from collections import Counter
from itertools import count
from pathlib import Path
from typing import NamedTuple

from forksafe_prof._base import procfs
from forksafe_prof._base.fields import pack_fields
from forksafe_prof._export.export import finish
from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.observed import Observed
from forksafe_prof._spool.sample import WAITS
from forksafe_prof._thinning import rounds
from forksafe_prof._thinning.allowances import allowances_of
from tests.support import ROOT

MS = 10**6
START = 10**9
LOOK_MS = 10
_FIRST_PID = 2**22 + 1000  # no real process has one of these
_SEGMENT_BYTES = 20_000


def text(words):
    return bodies.U32.pack(len(words.encode())) + words.encode()


class Doing(NamedTuple):
    stack: tuple[str, ...]
    wait: str = "core"  # then it runs
    has_woken: bool = False


class Worker:
    """`threads(ms)` gives what each thread does then, by name."""

    def __init__(self, job, threads, role, start_ms, end_ms, anew_every_ms):
        self.pid, self.job, self.threads = next(job.pids), job, threads
        self.id = layout.worker_id(self.pid, START + start_ms * MS)
        self.now_ms, self.end_ms, self.anew_every_ms = start_ms, end_ms, anew_every_ms
        self.truth = Counter()  # milliseconds by thread's name, stack and wait
        self._tids, self._states = {"MainThread": self.pid}, {}
        self._pending, self._sequences = {0: b"", 3: b""}, {0: 0, 3: 0}
        self._fields = {"role": role, "python": "sample", "collector.python": "ok", "rate": "100"}
        self._has_begun, self.ppid = False, 1

    def append(self, writer, kind, tid, body):
        body += bytes(-len(body) % 8)
        if writer == 3:
            self._ends_in_tick = kind == layout.TICK
        if len(self._pending[writer]) > _SEGMENT_BYTES:
            self._save(writer)
            self._pending[writer], self._sequences[writer] = b"", self._sequences[writer] + 1
        size = layout.RECORD.size + len(body)
        self._pending[writer] += layout.RECORD.pack(size << 8 | kind, tid, START + self.now_ms * MS) + body

    def _save(self, writer):
        data, sequence = self._pending[writer], self._sequences[writer]
        path = Path(self.job.path, f"{self.id}-{writer}-{sequence}.seg")
        size, birth = layout.SEGMENT.size + len(data), layout.split_worker_id(self.id)[1]
        # Of a worker in another pid namespace, nobody can tell that it has ended.
        namespace = procfs.pid_namespace() + (self.end_ms is None)
        ids = layout.SEGMENT.size, self.pid, self.ppid, birth, namespace, size, writer, sequence, 0, 0
        before = path.stat().st_size if path.exists() else 0
        path.write_bytes(layout.SEGMENT.pack(layout.SEGMENT_MAGIC, layout.VERSION, 1, *ids) + data)
        self.job.capture.control.adjust(size - before, not before, 0)

    def _begin_anew(self):
        self._functions, self._nodes, self._states = {}, {}, {}
        sampling = bodies.SAMPLING.pack(START + self.now_ms * MS, LOOK_MS * MS, 2000, 1, 0, 0)
        self.append(3, layout.SAMPLING, 0, sampling + text(""))

    def _node(self, stack):
        if stack and stack not in self._nodes:
            parent, name = self._node(stack[:-1]), stack[-1]
            if name not in self._functions:
                key = self._functions[name] = len(self._functions) + 1
                self.append(3, layout.FRAME, 0, bodies.FRAME.pack(key, 1) + text(name) + text("/job/a.py"))
            key = self._nodes[stack] = len(self._nodes) + 1
            self.append(3, layout.NODES, 0, bodies.NODE.pack(key, parent, self._functions[name], 2))
        return self._nodes.get(stack, 0)

    def _look(self):
        since, doings = START + self.now_ms * MS, self.threads(self.now_ms)
        if not self._has_begun:
            for writer in (0, 3):
                self.append(writer, layout.PROCESS, 0, pack_fields(self._fields))
        if not self._has_begun or (self.anew_every_ms and not self.now_ms % self.anew_every_ms):
            self._begin_anew()
        self._has_begun = True
        for name in self._states.keys() - doings.keys():
            ended = bodies.STATE.pack(since, 0, 0, 0, 0, 0, 0, layout.HAS_ENDED, 0)
            self.append(3, layout.STATE, self._tids[name], ended)
        for name, doing in doings.items():
            if name not in self._tids:
                self._tids[name] = next(self.job.pids)
                self.append(3, layout.THREAD, self._tids[name], text(name))
            self.truth[name, doing.stack, doing.wait] += LOOK_MS
            if doing.has_woken or doing != self._states.get(name):
                running, flags = (
                    layout.WHOLE_SHARE * (doing.wait == "core"),
                    layout.HAS_WOKEN * doing.has_woken,
                )
                node, wait = self._node(doing.stack), WAITS.index(doing.wait)
                state = bodies.STATE.pack(since, 0, node, 0, running, wait, 0, flags, 0)
                self.append(3, layout.STATE, self._tids[name], state)
        self._states = {name: doing._replace(has_woken=False) for name, doing in doings.items()}
        self.now_ms += LOOK_MS
        tick = bodies.TICK.pack(since + LOOK_MS * MS, since + 2 * LOOK_MS * MS)
        if self._ends_in_tick:
            self._pending[3] = self._pending[3][: -len(tick)] + tick
        else:
            self.append(3, layout.TICK, 0, tick)

    def run_until(self, until_ms):
        until_ms = min(until_ms, self.end_ms or until_ms)
        if self.now_ms < until_ms:
            while self.now_ms < until_ms:
                self._look()
            for writer in (0, 3):
                self._save(writer)


class Job:
    def __init__(self, folder, max_bytes=10**9):
        self.folder, self.path = folder, f"{folder}/spool"
        os.makedirs(self.path)
        fields = pack_fields(Capture(str(ROOT / "tests/samples/spool-v1")).fields)
        numbers = 0, START, 2**62, 1_700_000_000 * 10**9, max_bytes, 0, 0, 0, len(fields), 0, 0
        header = layout.CONTROL.pack(layout.CONTROL_MAGIC, layout.VERSION, *numbers)
        Path(self.path, "control").write_bytes(header + bytes(layout.LOSS_SLOT.size) + fields)
        self.capture = Capture(self.path)
        self.capture.control.adjust(os.path.getsize(f"{self.path}/control"), 0, 0)
        self.pids, self.workers, self.now_ms = count(_FIRST_PID), [], 0

    def add(self, threads, role="worker", start_ms=0, end_ms=None, anew_every_ms=0):
        self.workers.append(Worker(self, threads, role, start_ms, end_ms, anew_every_ms))
        return self.workers[-1]

    def run_until(self, until_ms):
        self.now_ms = until_ms
        for worker in self.workers:
            worker.run_until(until_ms)

    def thin(self, whole_ms=5000, **allowed):
        allowances = allowances_of(self.capture)._replace(whole_ns=whole_ms * MS, **allowed)
        rounds.thin(self.capture, START + self.now_ms * MS, allowances)

    def run_and_thin(self, until_ms, every_ms=7000, **allowed):
        for now_ms in [*range(self.now_ms + every_ms, until_ms, every_ms), until_ms]:
            self.run_until(now_ms)
            self.thin(**allowed)

    def export(self):
        self.capture.control.stop(layout.STOP_OWNER, START + self.now_ms * MS)
        path = f"{self.folder}/trace.json"
        finish(self.capture, Observed(), path, keeps_spool=True)
        return Trace(path)


class Trace:
    def __init__(self, path):
        self.path, self.data = path, json.loads(Path(path).read_bytes())
        self.events = self.data["traceEvents"]

    def slices(self, category, pid=None):
        found = (e for e in self.events if e.get("cat") == category and e["ph"] == "X")
        return sorted((e for e in found if pid in (None, e["pid"])), key=lambda e: (e["ts"], -e["dur"]))

    def coarse(self, pid):
        return next((e for e in self.slices("fsprof", pid) if e["name"] == "coarse samples"), None)

    def stacks(self, pid):
        functions, stacks = {}, {0: ()}
        for event in self.events:
            if event["name"] == "stacks" and event["pid"] == pid:
                functions |= {row[0]: row[1] for row in event["args"].get("functions", ())}
                numbers = iter(map(int, event["args"]["nodes"].split()))
                for node, parent, function, _ in zip(*[numbers] * 4, strict=True):
                    stacks[node] = (*stacks[parent], functions[function])
        return stacks

    def totals_ms(self, pid):
        """By stack and wait: the totals, and the states after them."""
        stacks, found, coarse = self.stacks(pid), Counter(), self.coarse(pid)
        for event in self.events:
            if event["name"] == "sample_totals" and event["pid"] == pid:
                numbers = iter(map(int, event["args"]["rows"].split()))
                for node, wait, wall_us, _, _ in zip(*[numbers] * 5, strict=True):
                    found[stacks[node], WAITS[wait]] += wall_us / 1000
        for state in self.slices("python_state", pid):
            start_us = max(state["ts"], coarse["ts"] + coarse["dur"] if coarse else 0)
            if (after_us := state["ts"] + state["dur"] - start_us) > 0:
                found[stacks[state["args"]["stack"]], state["args"]["wait"]] += after_us / 1000
        return found
