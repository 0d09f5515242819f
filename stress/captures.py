"""Starts and stops captures of a running job at random, with or without a fault in each."""

import contextlib
import random
import signal
import subprocess
import time
from collections.abc import Iterator

import psutil

from stress.arena import Arena
from stress.audit import Window

ENDINGS = ("deadline", "Ctrl-C")
FAULTS = ("daemon killed", "daemon stopped", "daemon restarted", "CLI killed")
_SHORTEST_S, _LONGEST_S = 0.3, 0.7


class Captures:
    def __init__(
        self,
        arena: Arena,
        seed: str,
        parent: int,
        kinds: tuple[str, ...],
        options: tuple[tuple[str, ...], ...] = ((),),
        longest_s: float = _LONGEST_S,
    ) -> None:
        """Each capture draws one of `options` for its command."""
        self._options = options
        self._longest_s = longest_s
        self._arena = arena
        self._random = random.Random(seed)
        self._parent = parent
        self._kinds = self._shuffled(kinds)
        self._begun = 0
        self.windows: list[Window] = []

    def _shuffled(self, kinds: tuple[str, ...]) -> Iterator[str]:
        while True:
            yield from self._random.sample(kinds, len(kinds))

    def take_one(self) -> None:
        arena, kind = self._arena, next(self._kinds)
        self._begun += 1
        length_ms = int(1000 * self._random.uniform(_SHORTEST_S, self._longest_s))
        asked_ms = 60_000 if kind == "Ctrl-C" else length_ms
        window = Window(arena.folder / f"window{self._begun}.json", time.monotonic_ns(), asked_ms * 10**6)
        options = self._random.choice(self._options)
        cli = arena.fsprof("trace", "--pid", self._parent, "-d", f"{asked_ms}ms", *options, "-o", window.path)
        # Workers find a capture by this file, so from now on every new process owes all its spans.
        arena.wait(lambda: any(arena.home.glob("*.capture")) or cli.poll() is not None)
        window.open_ns = time.monotonic_ns()
        arena.mark("plant")
        # A fault may also fall after the window, into the last round of questions or the export.
        delay_s = length_ms / 1000 * (self._random.uniform(0, 1.3) if kind in FAULTS else 1)
        arena.wait(lambda: cli.poll() is not None, delay_s)
        self._strike(kind, cli, window)
        status = arena.finish(cli)
        if kind in FAULTS:
            arena.tally.counts[kind] += 1
            self._recover(window)
        # A command that loses its daemon before the first answers may decline, with a message.
        if kind.startswith("daemon") and status == 1 and delay_s < _SHORTEST_S:
            arena.tally.counts["declined"] += 1
        elif status not in (0, 3) and kind != "CLI killed":
            arena.tally.miss("failed_captures", f"{window.path.name} ({kind}): the command exited {status}")
        elif not window.path.exists():
            arena.tally.miss("failed_captures", f"{window.path.name} ({kind}): there is no trace")
        if window.path.exists():
            # Without its daemon a worker needs a tick to notice, and a killed capture may not last one.
            window.must_hold = self._parent if kind in ENDINGS or delay_s >= _SHORTEST_S else None
            self.windows.append(window)

    def _strike(self, kind: str, cli: subprocess.Popen[bytes], window: Window) -> None:
        arena = self._arena
        if kind in ("Ctrl-C", "CLI killed"):
            window.cut_ns = time.monotonic_ns()
            cli.send_signal(signal.SIGINT if kind == "Ctrl-C" else signal.SIGKILL)
        elif kind == "daemon stopped":
            daemons = arena.daemons()
            for action in (psutil.Process.suspend, psutil.Process.resume):
                for daemon in daemons:
                    with contextlib.suppress(psutil.Error):
                        action(daemon)
                arena.finish(cli)
        elif kind in FAULTS:
            arena.kill_daemons()  # and the next command starts one
            if kind == "daemon restarted":
                arena.start_daemon()

    def _recover(self, window: Window) -> None:
        """A command that was killed after writing its trace leaves a spool too, which must give the same."""
        arena = self._arena
        if any(arena.home.glob("spools/*")):
            if arena.finish(arena.fsprof("recover", "-o", window.path)) == 0:
                arena.tally.counts["recovered"] += 1
            elif not window.path.exists():
                arena.tally.miss("failed_captures", f"{window.path.name}: `fsprof recover` failed")
