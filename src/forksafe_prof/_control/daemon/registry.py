"""The workers that are connected, and whether each still lives."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from forksafe_prof._base.fields import Fields


@dataclass
class Member:
    route: bytes  # ZeroMQ's name for the connection
    pid: int  # from the kernel, not from the worker; 0 if it is outside our pid namespace
    process: psutil.Process | None  # remembers the start time, so a reused pid is not mistaken for it
    fields: Fields
    fault: str = ""  # why we cannot talk to it, such as another protocol version; empty if we can

    def is_alive(self) -> bool:
        if self.process is None:
            return True
        try:
            return self.process.is_running() and (
                self.process.status() != psutil.STATUS_ZOMBIE or self.process.num_threads() > 1
            )
        except psutil.NoSuchProcess:
            return False
        except (psutil.Error, OSError):
            return True


class Registry:
    def __init__(self) -> None:
        self._members: dict[bytes, Member] = {}
        self._routes: dict[int, bytes] = {}

    def __iter__(self) -> Iterator[Member]:
        return iter(list(self._members.values()))

    def get(self, route: bytes) -> Member | None:
        return self._members.get(route)

    def register(self, route: bytes, pid: int, fields: Fields, fault: str = "") -> None:
        if known := self._members.get(route):
            known.fields, known.fault = fields, fault
            return
        process = None
        try:
            with contextlib.suppress(psutil.AccessDenied):
                process = psutil.Process(pid) if pid else None
        except psutil.NoSuchProcess:
            return
        # One pid is one worker: a new connection means a reconnection, an exec or a reused pid.
        if pid and (earlier := self._members.get(self._routes.get(pid, b""))):
            self.remove(earlier)
        self._members[route] = Member(route, pid, process, fields, fault)
        self._routes[pid] = route

    def remove(self, member: Member) -> None:
        self._members.pop(member.route, None)
        if self._routes.get(member.pid) == member.route:
            del self._routes[member.pid]

    def sweep(self) -> None:
        """Removes dead workers. Their connections may not close, since a child can keep its parent's open."""
        for member in self:
            if not member.is_alive():
                self.remove(member)
