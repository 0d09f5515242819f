"""An agent's end of the channel: its stdin and stdout."""

import base64
import contextlib
import os
import select
import zlib
from collections import deque

from forksafe_prof._base.units import MS_NS
from forksafe_prof._control.cluster import wire
from forksafe_prof._control.cluster.wire import Message
from forksafe_prof._native import core

_PIECE = 48_000
_PROGRESS_NS = 200 * MS_NS
# A connection can die with no sign, so give up after this long. It must outlast the longest real wait, which
# is for the command to merge a large trace.
_SILENCE_LIMIT_S = 3600


class ChannelClosed(Exception):
    """The command has gone, or has given up on this host."""


class AgentChannel:
    def __init__(self) -> None:
        self.spool = ""  # the command tells the user of this path if this host drops out
        self._decoder = wire.Decoder(wire.TO_AGENT)
        self._inbox: deque[Message] = deque()
        self._is_closed = False
        self._progress_ns = 0

    def send(self, kind: str, **fields: object) -> None:
        data = memoryview(wire.encode(wire.FROM_AGENT, kind, fields))
        try:
            while data:
                if not select.select([], [1], [], _SILENCE_LIMIT_S)[1]:
                    raise ChannelClosed
                try:
                    # After select(), this much cannot block.
                    data = data[os.write(1, data[: select.PIPE_BUF]) :]
                except BlockingIOError:
                    continue
        except OSError:
            raise ChannelClosed from None

    def progress(self, label: str, fraction: float, at_once: bool = False) -> None:
        """Reports progress, at most five times a second unless `at_once`.

        The command takes these as proof that we are not stuck, so only the thread that does the work may send
        them.
        """
        if at_once or core.now_ns() >= self._progress_ns:
            self._progress_ns = core.now_ns() + _PROGRESS_NS
            with contextlib.suppress(ChannelClosed):  # let the work end cleanly; the next `send` raises
                self.send("progress", label=label, fraction=fraction, spool=self.spool)

    def tell(self, news: str) -> None:
        """Has the command say it to its user."""
        with contextlib.suppress(ChannelClosed):
            self.send("news", text=news)

    def send_file(self, path: str) -> None:
        checksum = 0
        with open(path, "rb") as file:
            while data := file.read(_PIECE):
                checksum = zlib.crc32(data, checksum)
                self.send("piece", data=base64.b64encode(data).decode())
        self.send("end", checksum=checksum)

    def receive(self) -> Message:
        while not self._inbox:
            if self._is_closed or not self._read(_SILENCE_LIMIT_S):
                raise ChannelClosed
        return self._inbox.popleft()

    def has_message_or_closed(self) -> bool:
        """Never waits. During a capture, either one means that the capture should stop."""
        if not self._is_closed:
            self._read(0)
        return self._is_closed or bool(self._inbox)

    def _read(self, timeout_s: float) -> bool:
        if not select.select([0], [], [], timeout_s)[0]:
            return False
        try:
            data = os.read(0, 1 << 16)
        except OSError:
            data = b""
        self._inbox += self._decoder.feed(data)
        self._is_closed = not data
        return True
