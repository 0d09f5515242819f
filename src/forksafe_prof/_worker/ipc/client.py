"""A worker's connection to the daemon. It never waits, and only the config thread uses it."""

from __future__ import annotations

from forksafe_prof._base import diagnostics
from forksafe_prof._base.errors import FormatError, describe
from forksafe_prof._base.fields import Fields
from forksafe_prof._native import core
from forksafe_prof._spool import messages
from forksafe_prof._worker.ipc import zmtp


class Client:
    def __init__(self) -> None:
        self._socket: core.Socket | None = None
        self._parser = zmtp.Parser()
        self._outgoing = b""
        self.is_registered = False

    @property
    def fd(self) -> int:
        return self._socket.fileno() if self._socket else -1

    @property
    def is_open(self) -> bool:
        return self._socket is not None

    @property
    def has_backlog(self) -> bool:
        return bool(self._outgoing)

    def connect(self, path: str) -> bool:
        """False if no daemon listens there. True if one may, whether or not this attempt worked."""
        self.close()
        try:
            self._socket = core.Socket(path)
        except (FileNotFoundError, ConnectionRefusedError):
            return False
        except OSError as error:
            diagnostics.report("daemon", f"cannot connect to {path}: {describe(error)}")
            return True
        self._parser = zmtp.Parser()
        self._write(zmtp.OPENING)
        return True

    def receive(self) -> list[tuple[str, Fields]]:
        """What has come. The end of the handshake shows as a message of the kind `connected`."""
        self._write(b"")
        if not self._socket:
            return []
        was_ready = self._parser.ready
        received: list[tuple[str, Fields]] = []
        try:
            bodies = self._parser.feed(self._socket.receive())
            if self._parser.ready and not was_ready:
                received.append(("connected", {}))
            received += map(messages.decode, bodies)
        except OSError:
            self.close()  # the daemon left, or the program closed our descriptor
        except messages.VersionError as error:
            # Stay connected, so that the daemon can name this worker to its users.
            diagnostics.report("daemon", f"the daemon is of no use: {error}; run `fsprof daemon --stop`")
        except FormatError as error:
            diagnostics.report("daemon", f"dropped the connection: {error}")
            self.close()
        if self._socket and any(kind == "welcome" for kind, _ in received):
            self.is_registered = True
            diagnostics.resolve("daemon")
        return received

    def send(self, kind: str, fields: Fields) -> None:
        if self._parser.ready:
            self._write(zmtp.frame(messages.encode(kind, fields)))

    def _write(self, data: bytes) -> None:
        if not self._socket or not (pending := self._outgoing + data):
            return
        try:
            self._outgoing = pending[self._socket.send(pending) :]
        except OSError:
            self.close()
        if len(self._outgoing) > messages.MAX_BYTES:
            self.close()

    def close(self) -> None:
        """Closes this process's copy, with no shutdown: a child must not end its parent's connection."""
        if self._socket:
            self._socket.close()
        self._socket, self._outgoing, self.is_registered = None, b"", False
