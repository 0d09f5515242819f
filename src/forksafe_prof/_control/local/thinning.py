"""Has a capture thinned while it runs, by a process of low priority for each round, and says what is lost."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable

from forksafe_prof._base import procfs
from forksafe_prof._base.errors import describe
from forksafe_prof._base.units import MS_NS, SECOND_NS, format_duration, format_size
from forksafe_prof._spool import layout
from forksafe_prof._spool.capture import Capture
from forksafe_prof._thinning import rounds

_MODULE = "forksafe_prof._control.local.thinning_round"
_NICENESS = 10
_PERIOD_NS = 15 * SECOND_NS
_SHARE, _URGENT_SHARE = 0.03, 0.25  # of one core
# Parts of the budget. _native/record/budget.c drops details from 0.7.
_URGENT_FROM, _RUNNING_OUT_FROM, _NOTABLE_GROWTH = 0.5, 0.6, 0.03
_STARVED_BELOW, _SHORTEST_TRIAL_NS = 0.33, 500 * MS_NS  # of one core, over at least this long
_RETRIAL_NS = 60 * SECOND_NS


class Pace:
    """When a round is due, and at which priority. `fullness` is the part of the budget that is used."""

    def __init__(self) -> None:
        self._due_ns = self._urgent_due_ns = 0
        self._urgent_from = _URGENT_FROM
        self._yields_from_ns = 0

    def is_due(self, now_ns: int, fullness: float) -> bool:
        return now_ns >= self._due_ns or (fullness > self._urgent_from and now_ns >= self._urgent_due_ns)

    def may_yield(self, now_ns: int, fullness: float) -> bool:
        """Whether the next round can have low priority: not if it is urgent, and one was starved lately."""
        return fullness <= _URGENT_FROM or now_ns >= self._yields_from_ns

    def gives_up_on(self, began_ns: int, now_ns: int, cpu_ns: int, fullness: float) -> bool:
        """Whether a round of low priority must be replaced."""
        age_ns = now_ns - began_ns
        is_needed = age_ns >= (_SHORTEST_TRIAL_NS if fullness > _RUNNING_OUT_FROM else _PERIOD_NS)
        if is_lost := is_needed and cpu_ns < _STARVED_BELOW * age_ns:
            self._yields_from_ns = now_ns + _RETRIAL_NS
        return is_lost

    def note_round(self, began_ns: int, cpu_ns: int, fullness: float, has_removed: bool) -> None:
        self._due_ns = began_ns + max(_PERIOD_NS, round(cpu_ns / _SHARE))
        self._urgent_due_ns = began_ns + round(cpu_ns / _URGENT_SHARE)
        # What one round could not free, the next cannot either.
        self._urgent_from = _URGENT_FROM if has_removed else max(_URGENT_FROM, fullness + _NOTABLE_GROWTH)


class _Round:
    def __init__(self, capture: Capture, now_ns: int, yields: bool) -> None:
        self.began_ns, self.yields = now_ns, yields
        self.removed_before = capture.segments_removed()
        # It inherits the mask, and so never gets the signals that are meant for the job.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            # In a session of its own, the kernel's autogroups would make its niceness count for nothing.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", _MODULE, capture.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | {"FSPROF": "0"},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        if yields:
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self.process.pid, os.nice(0) + _NICENESS)

    def end(self) -> str:
        """Kills it if it still runs. Returns its last line."""
        with self.process as process:
            process.kill()
            assert process.stdout
            return process.stdout.read().decode(errors="replace").strip().rpartition("\n")[2]


class Thinning:
    def __init__(self, capture: Capture, warn: Callable[[str], None]) -> None:
        self._capture = capture
        self._warn = warn
        self._pace = Pace()
        self._round: _Round | None = None
        self._told: set[str] = set()

    @property
    def pids(self) -> list[int]:
        """Of the round that is running, if any."""
        return [self._round.process.pid] if self._round else []

    def advance(self, now_ns: int) -> None:
        """It never waits for a round's work."""
        capture = self._capture
        budget_bytes = max(capture.budget_bytes(), 1)
        fullness = capture.used_bytes() / budget_bytes
        self._tell_of_shortages(budget_bytes)
        if not self._round:
            if self._pace.is_due(now_ns, fullness) and rounds.is_due(capture):
                self._begin(now_ns, fullness, self._pace.may_yield(now_ns, fullness))
        elif self._round.process.poll() is not None:
            self._collect(self._round, fullness)
        elif self._round.yields and (stat := procfs.stat(self._round.process.pid)):
            if self._pace.gives_up_on(self._round.began_ns, now_ns, stat.cpu_ns, fullness):
                self.stop()
                self._begin(now_ns, fullness, yields=False)
        else:  # whoever stopped the job's whole group may have continued only part of it
            self._round.process.send_signal(signal.SIGCONT)

    def stop(self) -> None:
        if running := self._round:
            self._round = None
            running.end()

    def _begin(self, now_ns: int, fullness: float, yields: bool) -> None:
        try:
            self._round = _Round(self._capture, now_ns, yields)
        except OSError as error:
            self._fail(now_ns, fullness, describe(error))

    def _collect(self, ended: _Round, fullness: float) -> None:
        self._round = None
        said, exit_code = ended.end(), ended.process.returncode
        figures = said.split()
        if exit_code or len(figures) != 3 or not "".join(figures).isdecimal():
            cause = f"it was ended by signal {-exit_code}" if exit_code < 0 else said
            self._fail(ended.began_ns, fullness, cause)
            return
        cpu_ns, period_ns, has_left_out = map(int, figures)
        has_removed = self._capture.segments_removed() > ended.removed_before
        self._pace.note_round(ended.began_ns, cpu_ns, fullness, has_removed)
        if period_ns:
            self._tell(
                "coarse",
                f"the capture is long, so older samples are now kept coarser, at first one in "
                f"{format_duration(period_ns)}. Totals by function and line stay right",
            )
        if has_left_out:
            self._tell(
                "left out",
                "the shortest of the older spans, calls, operators and GPU records are now left out, and "
                "counted by name. A larger --max-size keeps more",
            )

    def _fail(self, began_ns: int, fullness: float, cause: str) -> None:
        self._pace.note_round(began_ns, 0, fullness, has_removed=False)
        self._tell("failure", f"a round of thinning the spool failed ({cause}). Recording goes on")

    def _tell_of_shortages(self, budget_bytes: int) -> None:
        shortages = self._capture.shortages()
        limit = "--max-size" if budget_bytes == self._capture.max_bytes else "what its disk can spare"
        cause = f"the spool is near {limit} ({format_size(budget_bytes)})"
        if shortages & layout.SHORTAGE_OF_DETAILS:
            what = "new spans, calls, operators and GPU records are dropped, and counted"
            self._tell("dropped", f"{cause}, so {what}, until thinning has made room")
        if shortages & layout.SHORTAGE_OF_SAMPLES:
            self._tell("slowed", f"{cause}, so sampling is slowed until thinning has made room")

    def _tell(self, subject: str, message: str) -> None:
        if subject not in self._told:
            self._told.add(subject)
            with contextlib.suppress(OSError):  # a closed stderr must not end the capture
                self._warn(message)
