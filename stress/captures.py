"""Starts and stops captures of a running job at random, with or without a fault in each."""

import contextlib
import random
import signal
import subprocess
import time
from collections.abc import Callable, Iterator

import psutil

from stress.audit import AskedWindow
from stress.supervisor import Supervisor

ENDINGS = ("deadline", "Ctrl-C")
FAULTS = ("daemon killed", "daemon stopped", "daemon restarted", "CLI killed")
_SHORTEST_S, _LONGEST_S = 0.3, 0.7
_UNTIL_CTRL_C_MS = 600_000


class CaptureSeries:
    def __init__(
        self,
        supervisor: Supervisor,
        seed: str,
        parent: int,
        kinds: tuple[str, ...],
        options: tuple[tuple[str, ...], ...] = ((),),
        longest_s: float = _LONGEST_S,
    ) -> None:
        """Each capture draws one of `options` for its command."""
        self._options = options
        self._longest_s = longest_s
        self._supervisor = supervisor
        self._random = random.Random(seed)
        self._parent = parent
        self._kinds = self._shuffled(kinds)
        self._begun = 0
        self.windows: list[AskedWindow] = []

    def _shuffled(self, kinds: tuple[str, ...]) -> Iterator[str]:
        while True:
            yield from self._random.sample(kinds, len(kinds))

    def take_one(self, while_open: Callable[[], object] = lambda: None) -> None:
        """`while_open` runs inside the capture, unless that is left to end by its own deadline."""
        supervisor, kind = self._supervisor, next(self._kinds)
        stalls = supervisor.clock.stalls
        length_ms = int(1000 * self._random.uniform(_SHORTEST_S, self._longest_s))
        cli, window = self._begin(_UNTIL_CTRL_C_MS if kind == "Ctrl-C" else length_ms)
        if kind == "Ctrl-C":
            supervisor.wait(lambda: self._note_joining(window) or cli.poll() is not None)
        if kind != "deadline":
            while_open()
        # A fault may also fall after the window, into the last round of questions or the export.
        delay_s = length_ms / 1000 * (self._random.uniform(0, 1.3) if kind in FAULTS else 1)
        end_s = supervisor.clock.now_s + delay_s
        supervisor.wait(lambda: self._note_joining(window) or cli.poll() is not None, delay_s)
        supervisor.wait(lambda: cli.poll() is not None, end_s - supervisor.clock.now_s)
        self._end_or_disrupt(kind, cli, window)
        status = supervisor.finish(cli)
        if kind in FAULTS:
            supervisor.tally.counts[kind] += 1
            self._recover(window)
        if supervisor.options.is_timed:
            # Without its daemon a worker needs a tick to notice, and a killed capture may not last one.
            had_time = kind in ENDINGS or delay_s >= _SHORTEST_S
        else:
            # Only this kind waits for the parent. Even then, a stall can make the daemon answer too late.
            had_time = kind == "Ctrl-C" and supervisor.clock.stalls == stalls
        if had_time:
            window.must_hold = self._parent
        self._check_command(kind, status, window)

    def _begin(self, duration_ms: int) -> tuple[subprocess.Popen[bytes], AskedWindow]:
        supervisor = self._supervisor
        self._begun += 1
        path = supervisor.folder / f"window{self._begun}.json"
        window = AskedWindow(path, time.monotonic_ns(), duration_ms * 10**6)
        options = self._random.choice(self._options)
        cli = supervisor.fsprof(
            "trace", "--pid", self._parent, "-d", f"{duration_ms}ms", *options, "-o", path
        )
        supervisor.wait(lambda: supervisor.is_capturing() or cli.poll() is not None)
        window.open_ns = time.monotonic_ns()  # the trace must have all the spans of any process born later
        return cli, window

    def _note_joining(self, window: AskedWindow) -> bool:
        """A parent that is seen to join in time must be in the trace, however slow the machine is."""
        has_joined = self._supervisor.has_joined(self._parent)
        if has_joined and time.monotonic_ns() < window.asked_ns + window.duration_ns:
            window.must_hold = self._parent
        return bool(window.must_hold)

    def _check_command(self, kind: str, status: int, window: AskedWindow) -> None:
        tally, where = self._supervisor.tally, f"{window.path.name} ({kind})"
        if status == 1 and not window.must_hold:  # it says that it traced nobody
            tally.counts["empty_captures"] += 1
        elif status not in (0, 3) and kind != "CLI killed":
            tally.miss("failed_captures", f"{where}: the command exited {status}")
        elif not window.path.exists():
            tally.miss("failed_captures", f"{where}: there is no trace")
        if window.path.exists():
            self.windows.append(window)

    def _end_or_disrupt(self, kind: str, cli: subprocess.Popen[bytes], window: AskedWindow) -> None:
        supervisor = self._supervisor
        if kind in ("Ctrl-C", "CLI killed"):
            window.cut_ns = time.monotonic_ns()
            cli.send_signal(signal.SIGINT if kind == "Ctrl-C" else signal.SIGKILL)
        elif kind == "daemon stopped":
            daemons = supervisor.daemons()
            for action in (psutil.Process.suspend, psutil.Process.resume):
                for daemon in daemons:
                    with contextlib.suppress(psutil.Error):
                        action(daemon)
                supervisor.finish(cli)
        elif kind in FAULTS:
            supervisor.kill_daemons()  # and the next command starts one
            if kind == "daemon restarted":
                supervisor.start_daemon()

    def _recover(self, window: AskedWindow) -> None:
        """A command that was killed after writing its trace leaves a spool too, which must give the same."""
        supervisor = self._supervisor
        if any(supervisor.home.glob("spools/*")):
            if supervisor.finish(supervisor.fsprof("recover", "-o", window.path)) == 0:
                supervisor.tally.counts["recovered"] += 1
            elif not window.path.exists():
                supervisor.tally.miss("failed_captures", f"{window.path.name}: `fsprof recover` failed")
