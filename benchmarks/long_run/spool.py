"""A spool that grows as that of `fsprof run` does, with busy workers that replay real samples at 100 Hz."""

import os
from pathlib import Path

import numpy as np

import forksafe_prof
from benchmarks.long_run.recording import RATE_HZ, Frame, Recording
from benchmarks.long_run.truth import Shares, true_shares
from forksafe_prof._base import procfs
from forksafe_prof._base.fields import pack_fields
from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._control.local import readings
from forksafe_prof._spool import bodies, layout, owner
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.sample import WAITS
from forksafe_prof._spool.selection import Selection

PERIOD_NS = 10 * MS_NS
_RUN_LOOKS = 10  # in a row, from one place in the recording
_LOOKS_A_READING = 10
_LOOKS_A_COLLECTION = 500
_FIRST_PID = 2**22 + 1000  # no real process has one of these
_LEAST_SEGMENT, _LARGEST_SEGMENT = 8 << 10, 4 << 20

_HEADER = [("word", "u4"), ("tid", "u4"), ("time", "u8")]
# A state and the tick that follows it. The two fields without a name here stay zero.
_LOOK = np.dtype(
    [
        *_HEADER,
        *[("since", "u8"), ("", "u8"), ("node", "u4"), ("", "u4"), ("running", "u2"), ("wait", "u2")],
        *[("flags", "u4"), ("tick", "u8"), ("tick_time", "u8"), ("at", "u8"), ("due", "u8")],
    ]
)


def _text(words: str) -> bytes:
    return bodies.U32.pack(len(words.encode())) + words.encode()


class _Writer:
    def __init__(self, capture: Capture, pid: int, ppid: int, number: int) -> None:
        self._capture, self._pid, self._ppid, self._number = capture, pid, ppid, number
        self._path = ""
        self._sequence = self._size = self._used = self._opened_ns = 0
        self._unsaved: list[bytes] = []

    def record(self, kind: int, tid: int, time_ns: int, body: bytes) -> None:
        body += bytes(-len(body) % 8)
        record = layout.RECORD.pack((layout.RECORD.size + len(body)) << 8 | kind, tid, time_ns) + body
        self.rows(record, len(record))

    def rows(self, data: bytes, row_size: int) -> None:
        """Each row begins with a record, and goes into one segment."""
        while data:
            if not (size := min((self._size - self._used) // row_size * row_size, len(data))):
                self._begin_segment(layout.RECORD.unpack_from(data)[2])
                continue
            self._unsaved.append(data[:size])
            data, self._used = data[size:], self._used + size

    def save(self) -> None:
        if data := b"".join(self._unsaved):
            with open(self._path, "r+b") as file:
                file.seek(self._used - len(data))
                file.write(data)
        self._unsaved.clear()

    def _begin_segment(self, time_ns: int) -> None:
        """As record/budget.c sizes them, for a job that is far from its budget."""
        self.save()
        lasted_s = (time_ns - self._opened_ns) / SECOND_NS
        wanted = self._size * 2 if lasted_s < 5 else self._size // 2 if lasted_s > 20 else self._size
        self._size, self._opened_ns = min(max(wanted, _LEAST_SEGMENT), _LARGEST_SEGMENT), time_ns
        capture, birth_ns = self._capture, self._capture.start_ns + self._pid - _FIRST_PID
        self._path = f"{capture.path}/{self._pid}-{birth_ns}-{self._number}-{self._sequence}.seg"
        # Of a worker in another pid namespace, nobody can tell that it is not there.
        ids = self._pid, self._ppid, birth_ns, procfs.pid_namespace() + 1
        start = layout.SEGMENT_MAGIC, layout.VERSION, layout.SEGMENT_APPEND, layout.SEGMENT.size
        header = layout.SEGMENT.pack(*start, *ids, self._size, self._number, self._sequence, 0, 0)
        Path(self._path).write_bytes(header)
        os.truncate(self._path, self._size)
        self._sequence, self._used = self._sequence + 1, len(header)
        capture.control.adjust(self._size, 1, 0)


class _Replay:
    """What the processes of one role replay."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.running = np.array([round(state.running * layout.WHOLE_SHARE) for state in recording.states])
        self.waits = np.array([WAITS.index(state.wait) for state in recording.states])
        self.flags = np.array([layout.HOLDS_GIL * state.holds_gil for state in recording.states])
        self.counts = np.zeros(len(recording.states), np.int64)  # of each state, in all that was written

    def truth(self) -> Shares:
        return true_shares(self.recording.states, self.counts)


class _Process:
    def __init__(self, capture: Capture, index: int, replay: _Replay, role: str) -> None:
        self._capture, self._replay, self._pid = capture, replay, _FIRST_PID + index
        self.id = layout.worker_id(self._pid, capture.start_ns + index)
        self._chance = np.random.default_rng(index)
        self._phases = self._chance.uniform(0, 7, replay.recording.tasks.max() + 1)
        self._functions: dict[tuple, int] = {}
        self._nodes: dict[tuple[int, Frame], int] = {}
        self._node_of_state = np.zeros(len(replay.counts), np.uint32)
        self._cpu_ns = 0
        ppid, start_ns = _FIRST_PID if index else 1, capture.start_ns + index
        self._python, self._sampler = (
            _Writer(capture, self._pid, ppid, n) for n in (0, layout.SAMPLE_WRITER)
        )
        fields = {"role": role, "job": "long-run", "command": "python workload.py", "rate": "100"}
        fields |= {"python": "sample", "collector.python": "ok", "collector.gc": "ok"}
        fields["package"] = os.path.dirname(forksafe_prof.__file__)
        fields["parent"] = layout.worker_id(_FIRST_PID, capture.start_ns) if index else ""
        for writer in (self._python, self._sampler):
            writer.record(layout.PROCESS, 0, start_ns, pack_fields(fields))
        sampling = bodies.SAMPLING.pack(start_ns, PERIOD_NS, 64_000, True, 0, 0)
        self._sampler.record(layout.SAMPLING, 0, start_ns, sampling + _text(""))

    def run(self, since_ns: int, looks: int, kept: readings.Readings) -> None:
        times_ns = since_ns + PERIOD_NS * np.arange(looks)
        states = self._choose(since_ns, looks)
        self._replay.counts += np.bincount(states, minlength=len(self._replay.counts))
        self._write_samples(times_ns, states)
        for time_ns in times_ns[_LOOKS_A_COLLECTION // 2 :: _LOOKS_A_COLLECTION].tolist():
            self._python.record(layout.GC, self._pid, time_ns, bodies.GC.pack(time_ns - MS_NS, 1, 100))
        self._write_readings(times_ns, states, kept)
        self._python.save()
        self._sampler.save()

    def _choose(self, time_ns: int, looks: int) -> np.ndarray:
        """Runs of the recording. A task's weight swings over two hours, in each process differently."""
        recording = self._replay.recording
        hours = (time_ns - self._capture.start_ns) / SECOND_NS / 3600
        weights = np.exp(np.sin(3 * hours + self._phases))[recording.tasks].cumsum()
        starts = weights.searchsorted(self._chance.uniform(0, weights[-1], -(-looks // _RUN_LOOKS)))
        places = starts[:, None] + np.arange(_RUN_LOOKS) * (RATE_HZ * PERIOD_NS // SECOND_NS)
        return recording.looks[places.ravel()[:looks] % len(recording.looks)]

    def _write_samples(self, times_ns: np.ndarray, states: np.ndarray) -> None:
        replay, changes = self._replay, np.flatnonzero(np.diff(states, prepend=-1))
        states, rows = states[changes], np.zeros(len(changes), _LOOK)
        rows["word"], rows["tick"] = 48 << 8 | layout.STATE, 32 << 8 | layout.TICK
        rows["tid"], rows["since"] = self._pid, times_ns[changes]
        rows["time"] = rows["tick_time"] = (
            times_ns[changes] + PERIOD_NS // 2
        )  # a change lies between two looks
        rows["at"] = times_ns[np.append(changes[1:], len(times_ns)) - 1] + PERIOD_NS // 2
        rows["due"] = rows["at"] + PERIOD_NS
        rows["running"], rows["wait"] = replay.running[states], replay.waits[states]
        rows["flags"] = replay.flags[states]

        definitions = {}
        for at in np.flatnonzero(self._node_of_state[states] == 0).tolist():
            if not self._node_of_state[states[at]]:
                definitions[at] = self._define(states[at])
        rows["node"] = self._node_of_state[states]
        data, done = rows.tobytes(), 0
        for at, records in (*definitions.items(), (len(rows), [])):
            self._sampler.rows(data[done * _LOOK.itemsize : at * _LOOK.itemsize], _LOOK.itemsize)
            for kind, body in records:
                self._sampler.record(kind, 0, int(times_ns[changes[at]]) + PERIOD_NS // 2, body)
            done = at

    def _define(self, state: int) -> list[tuple[int, bytes]]:
        records, rows, node = [], [], 0
        for frame in self._replay.recording.states[state].frames:
            if (node, frame) not in self._nodes:
                name, file, first_line, line = frame
                if frame[:3] not in self._functions:
                    key = self._functions[frame[:3]] = len(self._functions) + 1
                    records.append(
                        (layout.FRAME, bodies.FRAME.pack(key, first_line) + _text(name) + _text(file))
                    )
                key = self._nodes[node, frame] = len(self._nodes) + 1
                rows.append(bodies.NODE.pack(key, node, self._functions[frame[:3]], line))
            node = self._nodes[node, frame]
        self._node_of_state[state] = node
        return records + ([(layout.NODES, b"".join(rows))] if rows else [])

    def _write_readings(self, times_ns: np.ndarray, states: np.ndarray, kept: readings.Readings) -> None:
        cpu_ns = self._cpu_ns + (self._replay.running[states] * (PERIOD_NS // layout.WHOLE_SHARE)).cumsum()
        self._cpu_ns = int(cpu_ns[-1])
        last = slice(_LOOKS_A_READING - 1, None, _LOOKS_A_READING)
        times_ns, cpu_ns = times_ns[last] + PERIOD_NS // 2, cpu_ns[last]
        resident = 60 * 10**6 + 4096 * self._chance.integers(0, 200, len(times_ns))
        walked = resident * (np.arange(len(times_ns)) % 50 == 0)
        zeros = np.zeros_like(times_ns)
        for kind, columns in {
            readings.RESOURCES: (cpu_ns, resident, cpu_ns // 10**4, cpu_ns // 10**5),
            readings.MEMORY: (resident - 20 * 10**6, cpu_ns // 10**4, walked, walked // 2, walked * 2 // 3),
            readings.LOAD: (zeros, zeros, zeros, zeros + 1),
        }.items():
            kept.append(self.id, kind, np.column_stack((times_ns, *columns)).astype("u8").tobytes())


class GrowingSpool:
    """Its clock is made up, and runs ahead of the real one. Its samples ignore the size budget."""

    def __init__(self, folder: str, parent: Recording, worker: Recording, workers: int) -> None:
        self.capture = owner.begin(folder, Selection(run="long-run"), {}, "")
        self.now_ns = self.capture.start_ns + PERIOD_NS
        self.readings = readings.Readings(self.capture)
        self.roles = {"parent": _Replay(parent), "worker": _Replay(worker)}
        roles = enumerate(["parent", *["worker"] * workers])
        self.processes = [_Process(self.capture, index, self.roles[role], role) for index, role in roles]

    def grow(self, seconds: int) -> None:
        for process in self.processes:
            process.run(self.now_ns, seconds * SECOND_NS // PERIOD_NS, self.readings)
        self.now_ns += seconds * SECOND_NS

    def end(self) -> None:
        self.capture.control.stop(layout.STOP_OWNER, self.now_ns - PERIOD_NS // 2)
