"""Decides when torch's profiler runs. It starts and stops on the main thread only, at safe points.

Those are step boundaries, the ends of batches, the edges of trace(), forks and exit. A program that reaches
none is interrupted by a pending call, which acts only if the stack shows that it is safe.
"""

from __future__ import annotations

from forksafe_prof._base.errors import describe
from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._native import core
from forksafe_prof._spool import layout, notices
from forksafe_prof._spool.collector_states import OK, OPS_IS_HELPER, OPS_NO_TORCH, OPS_NOT_STARTED
from forksafe_prof._worker.collectors.contract import Collector, Context
from forksafe_prof._worker.integrations.torch.neighbours import UserProfilers, is_stack_plain
from forksafe_prof._worker.integrations.torch.profiler import Profiler
from forksafe_prof._worker.integrations.torch.roles import roles
from forksafe_prof._worker.rank import rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_POLL_NS = 20 * MS_NS
# Events wait in torch's memory until a stop. Restarting bounds that memory, and what a kill loses.
# The time between restarts aims at this many events, within the shortest and longest time below.
_EVENTS_PER_RESTART = 100_000
_RESTART_NS = (100 * MS_NS, 2 * SECOND_NS)

_IN_MEMORY = (
    "its latest operators were lost in torch's memory: it was killed, or reached no safe point in time"
)
_OTHER_THREAD = "it steps on a thread other than the main one, whose operators cannot be recorded"
_GAVE_WAY = "it gave way to the program's own torch.profiler for part or all of the window"


class Ops(Collector):
    """One capture's request for operators. It has its own writer, as the last save comes after the window."""

    name = "ops"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.context = context
        self.is_open = True
        self.result = OK  # the state to record once the profiler has stopped and saved
        self._writer: core.Recorder | None = None
        self._state = ""

    def start(self) -> str | None:
        if not self.context.settings.wants_ops:
            return None
        self._writer = self.context.new_writer(layout.OPERATOR_WRITER)
        self.set_state(operators.why_not() or OPS_NOT_STARTED)
        operators.request(self)
        return None  # the state changes later, so `set_state` records it

    def stop(self) -> None:
        self.is_open = False

    def set_state(self, state: str) -> None:
        if state != self._state and self._writer:
            self._state = state
            self.context.set_state(self.name, state, self._writer)
        if self._state == _IN_MEMORY:  # that is for the trace of a process that dies, and not for status()
            self.context.states[self.name] = self.result

    def note_missing(self, reason: str) -> None:
        """Some operators are missing, whatever happens later."""
        self.result = reason
        self.set_state(_IN_MEMORY if self._state == _IN_MEMORY else reason)

    def save(self, body: bytes) -> None:
        if self._writer and not self._writer.note(layout.OPERATORS, body):
            self.result = "some operators could not be written to the spool"

    def hold(self, holding: bool) -> None:
        """Asks the capture's owner to wait for the last save."""
        notices.post(self.context.spool_prefix, notices.HOLD, "1" if holding else None)


class Operators:
    """Runs the profiler for one capture at a time.

    `_wanted` is the capture that asks for it, and any thread may set that. `_running` is the one that it
    records for now, and only the main thread changes that.
    """

    def __init__(self) -> None:
        self._profiler: Profiler | None = None
        self._fault = OPS_NO_TORCH
        self._refusal = ""
        # Whether a record_function range may be open that began under the program's profiler, or under ours.
        # It must be ended before the other kind starts: see `Profiler.end_open_ranges`.
        self._has_foreign_ranges = False
        self._has_own_ranges = False
        self._needs_plain_stack = False  # the next start must be outside any compiled or traced code
        self._stopped_in_backward = False  # so the autograd engine will switch it on again
        self.user_profilers = UserProfilers()
        self._restart_after_ns = _RESTART_NS[1] // 4
        self._reset()

    def _reset(self) -> None:
        self._wanted: Ops | None = None
        self._running: Ops | None = None
        self._thread = 0
        self._started_ns = 0
        self._in_batches_only = False
        self._is_switching = False

    def attach(self, torch: Any, is_late: bool) -> None:
        try:
            self._profiler, self._fault = Profiler(torch), ""
        except (AttributeError, TypeError) as error:
            self._fault = f"this torch lacks the profiler that we use: {describe(error)}"
        self._has_foreign_ranges = is_late
        if ops := self._wanted:
            ops.set_state(self.why_not() or OPS_NOT_STARTED)

    def why_not(self) -> str:
        is_helper = rank.is_launcher or (roles.service() or "").startswith("compile")
        return self._fault or self._refusal or (OPS_IS_HELPER if is_helper else "")

    def request(self, ops: Ops) -> None:
        """Interrupts the main thread when a start or stop is overdue, until the last stop."""

        def poll() -> int | None:
            # In the middle of a restart `_running` is None, but this poll is needed for the stop to come.
            if (
                not self._is_switching
                and self._running is not ops
                and not (ops.is_open and self._wanted is ops)
            ):
                if self._wanted is ops:
                    self._wanted = None
                return None
            if self._is_overdue():
                core.call_on_main_thread(self._interrupt)
            return core.now_ns() + _POLL_NS

        self._wanted = ops
        ops.context.polls.add(poll, core.now_ns() + _POLL_NS)

    def confine_to_batches(self) -> None:
        """A loader worker may be blocked or terminated between batches, so it holds nothing then."""
        self._in_batches_only = True
        self.pause()

    def _is_over(self, ops: Ops) -> bool:
        return not ops.is_open or ops.context.is_finished or ops.context.capture.has_ended()

    def _may_start(self, for_batch: bool = False) -> bool:
        ops = self._wanted
        if not ops or self._is_over(ops) or self.why_not():
            return False
        return for_batch or not (self._in_batches_only or ops.context.awaits_step)

    def _is_overdue(self) -> bool:
        if running := self._running:
            # A restart is left to a step boundary if one comes, so that steps stay whole.
            return self._is_over(running) or core.now_ns() > self._started_ns + 2 * self._restart_after_ns
        return self._may_start()

    def _interrupt(self) -> None:
        if is_stack_plain():
            self.safe_point()

    def safe_point(self, for_batch: bool = False) -> None:
        if self._wanted or self._running or self._stopped_in_backward:
            self._start_or_stop(self._may_start(for_batch))

    def at_step(self) -> None:
        if (ops := self._wanted) and not core.is_main_thread():
            ops.note_missing(_OTHER_THREAD)
        self.safe_point()

    def pause(self) -> None:
        """Stops and saves. The next safe point starts it again."""
        if self._running or self._stopped_in_backward:
            self._start_or_stop(False)

    def _stop_at_exit(self) -> None:
        """For good, or the poll could have it started again just before the process ends."""
        if ops := self._wanted:
            ops.stop()
        self.pause()

    def refuse(self, reason: str) -> None:
        self._refusal = reason
        if ops := self._wanted:
            ops.note_missing(reason)
        self.pause()

    def before_fake_tensors(self) -> None:
        """Reading a fake tensor's shape fixes its symbolic sizes, which changes what is compiled."""
        ops = self._running
        if ops and ops.context.settings.record_shapes and self._profiler:
            self._needs_plain_stack = True
            if self._profiler.is_in_backward():
                self._profiler.mute_backward()
            else:
                self.pause()

    def expect_user_profiler(self, profiler: object) -> None:
        self.user_profilers.add(profiler)
        self.give_way()

    def give_way(self) -> None:
        """The program's own profiler is about to start."""
        if (ops := self._wanted) and not self._is_over(ops):
            ops.note_missing(_GAVE_WAY)
        self._has_foreign_ranges = self._needs_plain_stack = True
        if self._profiler and core.is_main_thread():
            self._repeat_undone_stop(self._profiler)
            if self._running:
                self._stopped_in_backward = self._profiler.is_in_backward()
                self._stop(self._profiler, self._running, again=False)
            if self._has_own_ranges:
                self._profiler.end_open_ranges()
            self._has_own_ranges = False

    def after_user_profiler(self, *args: object) -> None:
        """Ours may be overdue: it cannot stop while the program's profiler is on in another thread."""
        if self._running:
            core.call_on_main_thread(self._interrupt)

    def _repeat_undone_stop(self, profiler: Profiler) -> None:
        """A stop inside the backward pass is undone when that returns."""
        if self._stopped_in_backward and not profiler.is_in_backward():
            self._stopped_in_backward = False
            profiler.repeat_undone_stop()

    def _start_or_stop(self, may_run: bool) -> None:
        profiler = self._profiler
        if not profiler or self._is_switching or not core.is_main_thread() or profiler.is_in_backward():
            return
        self._is_switching = True
        try:
            self._repeat_undone_stop(profiler)
            # While another thread profiles all threads, a stop would take its profiler in place of ours.
            if (ops := self._running) and not profiler.is_wanted_elsewhere():
                again = may_run and ops is self._wanted
                if not again or core.now_ns() > self._started_ns + self._restart_after_ns:
                    self._stop(profiler, ops, again)
            if may_run and (ops := self._wanted) and not self._running:
                self._start(profiler, ops)
        except Exception as error:
            core.pass_on_if_sent(error)  # torch's profiler is in an unknown state even so
            self._fault = f"torch's profiler failed: {describe(error)}"
            for ops in filter(None, (self._running, self._wanted)):
                ops.set_state(self._fault)
                ops.hold(False)
            self._running = None
        finally:
            self._is_switching = False

    def _start(self, profiler: Profiler, ops: Ops) -> None:
        if self.user_profilers or profiler.is_taken():
            return ops.note_missing(_GAVE_WAY)
        if self._needs_plain_stack and not is_stack_plain():
            return None
        self._needs_plain_stack = False
        if self._has_foreign_ranges:
            profiler.end_open_ranges()
        self._has_own_ranges, self._has_foreign_ranges = True, False
        for integration in ops.context.integrations:
            integration.call_at_exit(self._stop_at_exit)
        ops.set_state(_IN_MEMORY)
        ops.hold(True)
        profiler.start(ops.context.settings.record_shapes)
        self._running, self._thread, self._started_ns = ops, core.thread_key(), core.now_ns()
        return None

    def _stop(self, profiler: Profiler, ops: Ops, again: bool) -> None:
        cut_ns = core.now_ns()
        with core.span("fsprof: save operators"):
            self._running = None
            events = profiler.stop()
            for body in profiler.records(events, cut_ns, again):
                ops.save(body)
        if again:
            wanted_ns = (cut_ns - self._started_ns) * _EVENTS_PER_RESTART // len(events)
            self._restart_after_ns = min(max(wanted_ns, _RESTART_NS[0]), _RESTART_NS[1])
            self._start(profiler, ops)
        if not self._running:
            ops.set_state(ops.result)
            ops.hold(False)

    def reset_in_child(self) -> None:
        """The parent stops it before a fork where it can. Otherwise the child has the parent's events."""
        if self._running and self._profiler and self._thread == core.thread_key():
            self._profiler.discard()
        self._reset()


operators = Operators()
