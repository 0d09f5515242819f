"""The daemon as a command sees it: found or started, then asked."""

import json
import os
import socket
import struct
import subprocess
import sys
import time
from itertools import count
from typing import Self

import zmq

from forksafe_prof._base import PACKAGE_FOLDER, fsprof_dir
from forksafe_prof._base.errors import FormatError, FsprofError
from forksafe_prof._base.fields import Fields
from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._native import core
from forksafe_prof._spool import messages

_START_DEADLINE_NS = 15 * SECOND_NS
_REPLY_DEADLINE_NS = 3 * SECOND_NS
_IDLE_EXIT = "10m"
EXIT_ALREADY_RUNNING = 4


class DaemonError(FsprofError):
    pass


class RefusedError(DaemonError):
    pass


def listening_pid(directory: str) -> int | None:
    """The daemon's pid, or None. The kernel says, so it works if it is suspended or of another version."""
    path = fsprof_dir.socket_path(directory)
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(path)
        except OSError:
            return None
        pid, uid, _ = struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if uid != os.geteuid():
        raise DaemonError(f"{path} is served by uid {uid}, not {os.geteuid()}")
    return int(pid)


def extra_kinds(directory: str) -> list[str]:
    """The kinds of message that the running daemon's extension adds. It starts no daemon."""
    if listening_pid(directory) is None:
        return []
    with Daemon(directory) as daemon:
        return daemon.status().get("extra_kinds", "").split()


def ensure_running(directory: str) -> None:
    """If two commands start a daemon at once, one of the two daemons gets the lock and the other leaves."""
    fsprof_dir.socket_path(directory)
    fsprof_dir.prepare(directory)
    deadline_ns = core.now_ns() + _START_DEADLINE_NS
    child: subprocess.Popen[bytes] | None = None
    while listening_pid(directory) is None:
        status = child.poll() if child else EXIT_ALREADY_RUNNING
        if status not in (None, EXIT_ALREADY_RUNNING) or core.now_ns() > deadline_ns:
            raise DaemonError(f"the daemon did not start; see {directory}/daemon.log, or run `fsprof daemon`")
        # Start one at first, and again if ours found the lock held by a daemon that then exited.
        if status is not None:
            child = _launch(directory)
        time.sleep(0.01)
    if child:
        child.returncode = 0  # it is meant to outlive us; this stops Popen from warning that it still runs


def own_command(directory: str, *words: str) -> tuple[list[str], dict[str, str]]:
    """The argv and environment that run this same `fsprof`, unarmed, from any folder."""
    package_root = os.path.dirname(PACKAGE_FOLDER)
    environment = os.environ | {"FSPROF_DIR": directory, "FSPROF": "0"}
    if search_path := os.environ.get("PYTHONPATH"):  # relative entries would break in another folder
        entries = [os.path.abspath(entry) for entry in search_path.split(os.pathsep)]
        environment["PYTHONPATH"] = os.pathsep.join([*entries, package_root])
    return [sys.executable, "-P", "-m", "forksafe_prof", *words], environment


def _launch(directory: str) -> "subprocess.Popen[bytes]":
    argv, environment = own_command(directory, "daemon", "--idle-exit", _IDLE_EXIT)
    with open(f"{directory}/daemon.log", "ab") as log:
        return subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env=environment,
            start_new_session=True,
        )


class Daemon:
    """ZeroMQ reconnects by itself, so this outlives a restart of the daemon."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._requests = count(1)
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.RECONNECT_IVL, 20)
        self._socket.connect(f"ipc://{fsprof_dir.socket_path(directory)}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._socket.close()
        self._context.term()

    def status(self) -> Fields:
        return self._receive(self._send("status", {}), _REPLY_DEADLINE_NS)

    def call(self, kind: str, fields: Fields | None = None) -> Fields:
        """Sends one of the kinds of message that an extension adds, and returns the reply."""
        return self._receive(self._send(kind, fields or {}), _REPLY_DEADLINE_NS)

    def begin_poll(self, capture_id: str, timeout_ns: int) -> str:
        """Has every worker look for captures and report. Pass the result to `end_poll`."""
        return self._send("poll", {"capture": capture_id, "timeout_ns": str(timeout_ns)})

    def end_poll(self, request: str, timeout_ns: int) -> list[Fields]:
        workers: list[Fields] = json.loads(self._receive(request, timeout_ns)["workers"])
        return workers

    def poll(self, timeout_ns: int) -> list[Fields]:
        return self.end_poll(self.begin_poll("", timeout_ns), timeout_ns + _REPLY_DEADLINE_NS)

    def ask(self, question: str, timeout_ns: int) -> list[Fields]:
        """A poll whose reports also have `answer.*` fields."""
        request = self._send("poll", {"ask": question, "timeout_ns": str(timeout_ns)})
        return self.end_poll(request, timeout_ns + _REPLY_DEADLINE_NS)

    def _send(self, kind: str, fields: Fields) -> str:
        request = str(next(self._requests))
        self._socket.send(messages.encode(kind, fields | {"request": request}), zmq.NOBLOCK)
        return request

    def _receive(self, request: str, timeout_ns: int) -> Fields:
        deadline_ns = core.now_ns() + timeout_ns
        advice = "end it with `fsprof daemon --stop` and try again"
        while self._socket.poll(max(deadline_ns - core.now_ns(), 0) // MS_NS):
            try:
                kind, fields = messages.decode(self._socket.recv())
            except FormatError as error:
                raise DaemonError(f"cannot use the daemon in {self._directory}: {error}; {advice}") from None
            if kind == "refused":
                raise RefusedError(f"the daemon in {self._directory} refused: {fields.get('reason')}")
            if fields.get("request") == request:
                return fields
        raise DaemonError(f"the daemon in {self._directory} does not answer; {advice}")
