"""Passes on each signal that the front got and the command did not.

A signal does not say who else it was sent to. So the front holds it for a moment, to hear from the witnesses:

    inside the group   outside   it was sent to                    the command
    no                 no        the front alone                   needs it from us
    yes                no        the group, as a terminal does     has it, unless it has left the group
    yes                yes       every process, as Slurm does      has it
"""

import contextlib
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass

from forksafe_prof._base import procfs
from forksafe_prof._base.units import MS_NS
from forksafe_prof._cli.running import witness
from forksafe_prof._cli.running.child import Child
from forksafe_prof._cli.running.linux import Signal, SignalQueue
from forksafe_prof._native import core

_HOLD_NS = 100 * MS_NS
# Afterwards the front waits on while the sender or a witness is awake, since that may only lack a core.
# The looks are counted, so that a stall of the front cannot use them up.
_LOOK_PERIOD_NS, _MOST_LOOKS = 5 * MS_NS, 200
# `timeout` signals its child and then its group at once, and the kernel makes one pending signal of the two.
_MERGE_NS = 20 * MS_NS
_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


@dataclass(eq=False)
class _Arrival:
    receiver: int  # the front or a witness
    signal: Signal
    at_ns: int
    command_group: int  # the command's process group at that time
    looks: int = 0


class Relay:
    def __init__(
        self,
        queue: SignalQueue,
        command: Child,
        inside: int,
        outside: int,
        is_handled: Callable[[Signal], bool],
    ) -> None:
        """`inside` and `outside` are the witnesses' pids. `is_handled` gets each other signal first."""
        self._is_handled = is_handled
        self._queue = queue
        self._command = command
        self._front, self._inside, self._outside = os.getpid(), inside, outside
        self._held: list[_Arrival] = []  # the oldest first

    def is_idle(self) -> bool:
        return not self._held

    def has_any_from_command(self) -> bool:
        self.receive(0)
        return any(arrival.signal.sender == self._command.pid for arrival in self._held)

    def pass_on_pending(self) -> None:
        """For the signals that may be older than the command or the witnesses."""
        for received in self._queue.take(0):
            if received.sender not in (self._inside, self._outside) and self._is_foreign(received):
                received.send_to(self._command.pid)

    def step(self, idle_wait_ns: int | None) -> None:
        """Waits for a signal or a due time, and passes on what is due. Reap next: it takes SIGCHLD too."""
        self.receive(max(self._due_in_ns(self._held[0]), _LOOK_PERIOD_NS) if self._held else idle_wait_ns)
        while due := [arrival for arrival in self._held if self._due_in_ns(arrival) <= 0]:
            oldest = due[0]
            pids = (oldest.signal.sender, self._inside, self._outside)
            if oldest.looks < _MOST_LOOKS and any(map(_is_awake, pids)):
                for arrival in due:
                    arrival.looks += 1
                return
            self.receive(0)  # a witness that is asleep has sent its report
            if oldest not in self._held:
                continue
            number = oldest.signal.number
            if any(each.receiver == self._front and each.signal.number == number for each in self._held):
                self._settle(number)
            else:  # all at once, since a flood leaves far more reports than the front has signals
                unmatched = {arrival for arrival in due if arrival.signal == oldest.signal}
                self._held = [arrival for arrival in self._held if arrival not in unmatched]

    def receive(self, timeout_ns: int | None, but_from: int | None = None) -> None:
        for received in self._queue.take(timeout_ns):
            if received.sender in (self._inside, self._outside):
                self._hold(received.sender, witness.read_report(received))
            elif self._is_handled(received):
                continue
            elif self._is_foreign(received) and received.sender != but_from and not self._repeats(received):
                self._drop_undone_by(received.number)
                self._hold(self._front, received)

    def await_reports(self, pid: int) -> None:
        """Receives what this witness has got so far."""
        for _ in range(_MOST_LOOKS):
            is_awake = _is_awake(pid)
            self.receive(_LOOK_PERIOD_NS if is_awake else 0)
            if not is_awake:
                return

    def send_to_commands_own_group(self, number: int) -> None:
        """Run directly, the command would have led our group, and a leader cannot leave its group."""
        if os.getpgrp() == self._front and self._command.exit_code is None:
            with contextlib.suppress(OSError):  # it may have made no group
                os.killpg(self._command.pid, number)

    def _is_foreign(self, received: Signal) -> bool:
        """False for news of our own children, and of our own failed writes."""
        if received.number == signal.SIGCHLD:
            return received.code <= 0
        return received.number not in (signal.SIGPIPE, signal.SIGXFSZ) or received.sender != self._front

    def _repeats(self, received: Signal) -> bool:
        return received.number < signal.SIGRTMIN and any(
            arrival.signal == received and core.now_ns() - arrival.at_ns < _MERGE_NS
            for arrival in self._held
            if arrival.receiver == self._front
        )

    def _drop_undone_by(self, number: int) -> None:
        """As the kernel does with pending signals. Else we could pass on a stop after its SIGCONT."""
        undone = _STOPS if number == signal.SIGCONT else {signal.SIGCONT} if number in _STOPS else set()
        self._held = [
            arrival
            for arrival in self._held
            if arrival.receiver != self._front or arrival.signal.number not in undone
        ]

    def _hold(self, receiver: int, received: Signal) -> None:
        group = os.getpgid(self._command.pid) if self._command.exit_code is None else os.getpgrp()
        self._held.append(_Arrival(receiver, received, core.now_ns(), group))

    @staticmethod
    def _due_in_ns(arrival: _Arrival) -> int:
        return arrival.at_ns + _HOLD_NS - core.now_ns()

    def _settle(self, number: int) -> None:
        """Takes each receiver's oldest arrival of this signal to be from one sending."""
        got = {arrival.receiver: arrival for arrival in self._held[::-1] if arrival.signal.number == number}
        self._held = [arrival for arrival in self._held if arrival not in got.values()]
        if self._outside in got:
            return
        received, group, command = got[self._front].signal, got[self._front].command_group, self._command
        if self._inside in got:
            if group == command.pid:
                self.send_to_commands_own_group(number)
        elif received.sender == command.pid:
            if parent := os.getppid():  # the command took us for its parent; pid 1 has none
                received.send_to(parent)
        elif command.exit_code is None:
            received.send_to(command.pid)


def _is_awake(pid: int) -> bool:
    try:
        found = procfs.stat(pid)
    except OSError:
        return False
    return found is not None and found.state not in "SIZX"
