"""Ties the native life cycle, in _native/cupti/session.c, to captures, forks, exit and other profilers."""

from __future__ import annotations

import os

from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._native import core
from forksafe_prof._spool import gpu_reasons, layout, notices
from forksafe_prof._worker.collectors.contract import Collector, Context
from forksafe_prof._worker.collectors.gpu import library_folders
from forksafe_prof._worker.fork.lock import Lock

# The values of `core.gpu_phase()`. docs/gpu.md has a table of these states.
IDLE, PREPARING, WATCHING, STARTING, RUNNING, OVERDUE, POISONED = range(7)

_POLL_NS = 50 * MS_NS
_GRACE_NS = 250 * MS_NS  # for kernels that are still running
_EXIT_GRACE_NS = SECOND_NS
_DEADLINE_NS = 5 * SECOND_NS


class Gpu(Collector):
    """One capture's request for GPU activity. The session serves it, and outlives it."""

    name = "gpu"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.context = context
        self.is_open = True

    def start(self) -> str | None:
        if not self.context.settings.gpu:
            return gpu_reasons.SWITCHED_OFF
        if reason := session.why_not():
            return reason
        session.request(self)
        return None

    def stop(self) -> None:
        self.is_open = False
        session.withdraw(self)


class Session:
    """This process's use of CUPTI, for one capture at a time. Any thread may call any method."""

    def __init__(self) -> None:
        self._gave_way = ""  # while another profiler in the program has CUPTI: the reason to record
        self._left = ""  # the same, from the start of a profiler after which we never use CUPTI again
        self._reset()

    def _reset(self) -> None:
        self._lock = Lock()  # protects `_served`; never waited for under the fork guard
        self._wanted: Gpu | None = None  # waits its turn, while the last capture's stop is under way
        self._served: Gpu | None = None  # the native side writes to this capture

    def why_not(self) -> str:
        if not core.gpu_has_driver():
            return gpu_reasons.NO_DRIVER
        if core.gpu_phase() == POISONED:
            return gpu_reasons.POISONED
        if core.gpu_hook_is_foreign():
            return gpu_reasons.INJECTED_TOOL
        return self._left or self._gave_way

    def request(self, gpu: Gpu) -> None:
        """Follows the native side until it has let go of this capture."""

        def poll() -> int | None:
            self._advance()
            return core.now_ns() + _POLL_NS if gpu.is_open or self._served is gpu else None

        self._wanted = gpu
        self._advance()
        if self._wanted is gpu:
            is_overdue = core.gpu_phase() == OVERDUE
            gpu.context.set_state(gpu.name, core.gpu_state() if is_overdue else gpu_reasons.STILL_STOPPING)
        gpu.context.polls.add(poll, core.now_ns() + _POLL_NS)

    def withdraw(self, gpu: Gpu) -> None:
        if self._wanted is gpu:
            self._wanted = None
        if self._served is gpu:
            core.gpu_stop(_GRACE_NS)

    def _advance(self, deadline_ns: int = 0) -> None:
        if self._lock.acquire(deadline_ns):
            try:
                self._hand_over()
                core.gpu_poll()
                self._follow_start()
            finally:
                self._lock.release()

    def _hand_over(self) -> None:
        """Takes the native side from a capture that has ended, and gives it to the one that waits."""
        if served := self._served:
            self._report(served)
            if not served.is_open:
                core.gpu_stop(_GRACE_NS)
            if core.gpu_release():
                self._report(served)
                self._served = None
        if (gpu := self._wanted) and not self._served and self._watch(gpu.context):
            self._wanted, self._served = None, gpu
            # Only a default: the export reads the native writer's state after this one, and keeps the last.
            gpu.context.set_state(
                gpu.name, gpu_reasons.POISONED if core.gpu_is_suspect() else gpu_reasons.NO_CUDA
            )
            if reason := self._left or self._gave_way:  # the other profiler began since `why_not` was asked
                core.gpu_stop(0, reason)

    def _watch(self, context: Context) -> bool:
        hold = os.fsencode(f"{context.spool_prefix}.gpu.{notices.HOLD}")
        wheels, toolkits = library_folders.of_wheels(), library_folders.of_toolkits()
        # No release of CUPTI can be unloaded safely, and one that stays loaded can slow the process for good.
        # That costs nothing more under `fsprof run`, whose capture is meant to last as long as the process.
        is_wanted = context.settings.gpu != "auto" or context.capture.asks_for_gpu
        refusal = None if is_wanted else gpu_reasons.NOT_ASKED
        writer = context.new_writer(layout.GPU_WRITER)
        return core.gpu_watch(writer, hold, wheels, toolkits, refusal, self._follow_start)

    def _follow_start(self) -> None:
        """Once the program uses CUDA: arranges to save before it ends.

        Also called on the main thread, as soon as the program's cuInit has returned.
        """
        phase, served = core.gpu_phase(), self._served
        if not served or phase not in (STARTING, RUNNING):
            return
        for integration in served.context.integrations:
            integration.call_at_exit(self._finish, last=True)
            integration.call_before_kill(self._save)

    def _report(self, gpu: Gpu) -> None:
        """Copies the native state for `status()`."""
        if state := core.gpu_state():
            gpu.context.states[gpu.name] = state  # the spool has it already

    def _save(self) -> None:
        if core.gpu_phase() in (STARTING, RUNNING):
            core.gpu_save(core.now_ns() + SECOND_NS)

    def settle(self) -> None:
        """Waits for a start or a stop that is under way. Never call it under the fork guard."""
        deadline_ns = core.now_ns() + _DEADLINE_NS
        for _ in range(2):  # the last capture's stop, and then this one's start
            if self._served or self._wanted:
                core.gpu_settle(deadline_ns)
                self._advance(deadline_ns)

    def give_way(self, reason: str, for_good: bool = False) -> None:
        """Another profiler in the program is about to take CUPTI, so stop for the rest of this capture."""
        had_left = self._left
        core.gpu_note_other_client()
        self.give_way_without_waiting(reason, for_good)
        deadline_ns = core.now_ns() + _DEADLINE_NS
        core.gpu_settle(deadline_ns)
        if not had_left:  # or CUPTI may have been finalised
            core.gpu_recall_buffers()
            core.gpu_settle(deadline_ns)

    def give_way_without_waiting(self, reason: str, for_good: bool = False) -> None:
        if for_good:
            self._left = reason
        else:
            self._gave_way = reason
        if gpu := self._wanted:
            self._wanted = None
            gpu.context.set_state(gpu.name, reason)
        if served := self._served:
            is_over = not served.is_open or served.context.capture.has_ended()
            core.gpu_stop(_GRACE_NS, *(() if is_over else (reason,)))

    def stop_giving_way(self) -> None:
        """The other profiler has stopped, so the next capture may start CUPTI."""
        self._gave_way = ""

    def _finish(self) -> None:
        self._wanted = None
        core.gpu_stop(_EXIT_GRACE_NS)
        core.gpu_settle(core.now_ns() + _DEADLINE_NS)

    def close(self) -> None:
        """At exit, while Python is still alive. Nothing calls CUPTI after this."""
        self._finish()
        core.gpu_close()

    def reset_in_child(self) -> None:
        if self._served:
            core.gpu_release()
        self._reset()


session = Session()
