"""What the daemon does with each message. It has no socket and no clock of its own.

It holds nothing that a capture needs: that is all in the spool, so a daemon may die or restart at any time.
"""

import json
import os
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from forksafe_prof._base import procfs
from forksafe_prof._base.errors import FsprofError
from forksafe_prof._base.fields import Fields
from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._control.daemon.registry import Member, Registry
from forksafe_prof._control.daemon.rounds import Round
from forksafe_prof._spool import messages
from forksafe_prof._spool.capture import Capture, spool_path
from forksafe_prof._spool.selection import Selection, pack_lineage, unpack_lineage

_SWEEP_NS = SECOND_NS
_ROUND_CHECK_NS = 20 * MS_NS
_LONGEST_ROUND_NS = 10 * SECOND_NS
_PROBE = messages.encode("probe")  # a worker ignores it; sending shows whether the connection is open


class Peer(NamedTuple):
    route: bytes
    uid: int
    pid: int


class Service:
    def __init__(self, directory: str, send: Callable[[bytes, bytes], bool], now_ns: int) -> None:
        """`send` returns False if the connection has closed."""
        self._directory = directory
        self._send = send
        self._registry = Registry()
        self._rounds: dict[str, Round] = {}
        self._round_ids = count(1)
        self._started_ns = self._swept_ns = now_ns
        self.last_used_ns = now_ns
        # Kinds of message that an extension adds. A handler gets the sender's pid, and returns the reply.
        self.extra_handlers: dict[str, Callable[[int, Fields], Fields]] = {}

    def members(self) -> list[Member]:
        return list(self._registry)

    def handle(self, peer: Peer, data: bytes, now_ns: int) -> None:
        """A bad message is refused and changes nothing."""
        if peer.uid != os.geteuid():
            return self._refuse(peer, f"this daemon serves uid {os.geteuid()} only")
        try:
            kind, fields = messages.decode(data)
            if kind in ("hello", "report"):
                return self._on_worker(peer, kind, fields, now_ns)
            return self._on_command(peer, kind, fields, now_ns)
        except messages.VersionError as error:
            self._on_other_version(peer, str(error), now_ns)
            return self._refuse(peer, str(error))
        except (FsprofError, ValueError, KeyError) as error:
            return self._refuse(peer, f"bad message: {error}")

    def _refuse(self, peer: Peer, reason: str) -> None:
        self._send(peer.route, messages.encode("refused", {"reason": reason}))

    def _on_worker(self, peer: Peer, kind: str, fields: Fields, now_ns: int) -> None:
        # Parse these now, so that a bad value gets this message refused, and cannot break a later round.
        unpack_lineage(fields["lineage"]), int(fields["namespace"]), int(fields["ppid"]), fields["worker"]
        # Answers, such as stacks, are large and soon out of date, so the registry does not keep them.
        answer = {name: fields.pop(name) for name in list(fields) if name.startswith("answer.")}
        self._registry.register(peer.route, peer.pid, fields)
        member = self._registry.get(peer.route)
        if kind == "hello":
            self._send(peer.route, messages.encode("welcome"))
        elif member and (current := self._rounds.get(fields.get("round", ""))):
            current.answered(member, answer)
            current.check_ns = now_ns + _ROUND_CHECK_NS

    def _on_other_version(self, peer: Peer, fault: str, now_ns: int) -> None:
        """Registers a worker of another protocol version from what /proc shows, so that it is listed."""
        if procfs.ProcessInfo(peer.pid).directory is None:
            return  # a command of another version
        ancestors = procfs.ancestors(peer.pid)
        fields = {
            "ppid": str(ancestors[0] if ancestors else 0),
            "lineage": pack_lineage(tuple((pid, now_ns) for pid in (peer.pid, *ancestors))),
            "namespace": str(procfs.pid_namespace()),
        }
        self._registry.register(peer.route, peer.pid, fields, fault)

    def _on_command(self, peer: Peer, kind: str, fields: Fields, now_ns: int) -> None:
        self.last_used_ns = now_ns
        reply = {"request": fields.get("request", "")}
        if kind == "poll":
            return self._begin_round(peer, fields, now_ns)
        if handler := self.extra_handlers.get(kind):
            self._send(peer.route, messages.encode("reply", reply | handler(peer.pid, fields)))
            return None
        if kind != "status":
            return self._refuse(peer, f"unknown kind of message: {kind[:40]!r}")
        reply |= {"pid": str(os.getpid()), "age_ns": str(now_ns - self._started_ns)}
        reply["registered"] = " ".join(str(member.pid) for member in self._registry)
        reply["extra_kinds"] = " ".join(self.extra_handlers)
        self._send(peer.route, messages.encode("reply", reply))
        return None

    def _begin_round(self, peer: Peer, fields: Fields, now_ns: int) -> None:
        capture_id = fields.get("capture", "")
        timeout_ns = min(int(fields["timeout_ns"]), _LONGEST_ROUND_NS)
        round_id = str(next(self._round_ids))
        current = Round(
            peer.route, fields.get("request", ""), now_ns + timeout_ns, self._selection(capture_id)
        )
        current.check_ns = now_ns + _ROUND_CHECK_NS
        self._rounds[round_id] = current
        # Send it to every worker, selected or not: a role can change, and only the worker knows its own now.
        push = messages.encode(
            "look", {"round": round_id, "capture": capture_id, "ask": fields.get("ask", "")}
        )
        for member in self._registry:
            if not self._send(member.route, _PROBE if member.fault else push):
                self._registry.remove(member)
            elif member.fault:
                current.give_up(member, "failed", member.fault)
            else:
                current.waiting[member.route] = member

    def _selection(self, capture_id: str) -> Selection | None:
        if not capture_id:
            return None
        try:
            return Capture(spool_path(self._directory, os.path.basename(capture_id))).selection
        except OSError:
            return None

    def advance(self, now_ns: int) -> int:
        """Does what is due, and returns when to call again."""
        for round_id, current in list(self._rounds.items()):
            expired = now_ns >= current.deadline_ns
            if expired or now_ns >= current.check_ns:
                current.check_ns = now_ns + _ROUND_CHECK_NS
                for member in list(current.waiting.values()):
                    self._check_silent_worker(current, member, expired)
            if not current.waiting:
                del self._rounds[round_id]
                reply = {"request": current.request, "workers": json.dumps(current.results)}
                self._send(current.requester, messages.encode("reply", reply))
        if now_ns - self._swept_ns >= _SWEEP_NS:
            self._swept_ns = now_ns
            self._registry.sweep()
        due = (min(current.check_ns, current.deadline_ns) for current in self._rounds.values())
        return min(due, default=self._swept_ns + _SWEEP_NS)

    def _check_silent_worker(self, current: Round, member: Member, expired: bool) -> None:
        if not member.is_alive():
            current.give_up(member, "exited", "it ended before it could record")
        elif expired and not self._send(member.route, _PROBE):
            current.give_up(member, "exited", "it called stop(), or started another program")
        elif expired:
            current.give_up(member, "unresponsive")
            return
        else:
            return
        self._registry.remove(member)
