"""Reads a trace file, ours or Kineto's, as a stream of Chrome events. Its content tells its format."""

import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from forksafe_prof._base.errors import FormatError, FsprofError, describe
from forksafe_prof._formats.chrome import reader as chrome_reader
from forksafe_prof._formats.chrome.reader import Parse
from forksafe_prof._formats.perfetto import reader as pftrace_reader
from forksafe_prof._formats.sink import Event

ReadProgress = Callable[[int, int], None]  # bytes of the file read, and in all (0 for a pipe)

_BLOCK = 1 << 16  # with larger ones, malloc gives back the memory of each and must fault it in again
_GZIP = b"\x1f\x8b"
_ARCHIVES = {b"PK\3\4": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"BZh": "bzip2"}


class TraceFile:
    """`top` has the keys that precede the events from the start, and all once the events are exhausted."""

    def __init__(
        self, path: str, file: io.BufferedReader, progress: ReadProgress | None, parse: Parse | None
    ) -> None:
        self.path = path
        self.top: Event = {}
        # The caller may add a category and a pid. Those slices are then left out, where that saves time.
        self.unwanted: set[tuple[str, int | str]] = set()
        self._file = file
        self._progress = progress
        self._parse = parse
        self._unread: Iterator[list[Event]] | None = self._begin()

    def events(self) -> Iterator[Event]:
        """In the file's order, which is not that of time. Each call starts again from the first.

        Every event has `ph` and `name` (texts), `ts` (a number), and `pid` and `tid` (integers, or texts that
        are not numbers). An `X` has `dur`. Where present, `cat` is a text and `args` a dict.
        """
        return chain.from_iterable(self.batches())

    def batches(self) -> Iterator[list[Any]]:
        """Each is a list of such events, or else of what `parse` made of them."""
        batches, self._unread = self._unread, None
        if batches is None:
            if not self._file.seekable():
                raise FsprofError(f"cannot read {self.path} twice: it is a pipe. Save it to a file first")
            self._file.seek(0)
            batches = self._begin()
        return batches

    def _begin(self) -> Iterator[list[Event]]:
        batches = self._batches()
        return chain([next(batches, [])], batches)  # reads a batch now, to refuse a non-trace at once

    def _batches(self) -> Iterator[list[Event]]:
        try:
            blocks = self._blocks()
            first = next(blocks, b"")
            for magic, kind in _ARCHIVES.items():
                if first.startswith(magic):
                    raise FormatError(f"it is a {kind} file. Unpack it first: only gzip is read directly")
            if pftrace_reader.recognises(first):
                yield from pftrace_reader.read(first, blocks, self.top, self.unwanted)
            else:
                yield from chrome_reader.read(first, blocks, self.top, self._parse)
        except EOFError:
            raise FormatError(f"cannot read {self.path}: it is cut off: its gzip data ends early") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise FormatError(f"cannot read {self.path}: its gzip data is damaged ({error})") from None
        except (FormatError, OSError, MemoryError) as error:
            raise FormatError(f"cannot read {self.path}: {describe(error)}") from None

    def _blocks(self) -> Iterator[bytes]:
        file = self._file
        size = os.fstat(file.fileno()).st_size
        source = gzip.GzipFile(fileobj=file, mode="rb") if file.peek(2).startswith(_GZIP) else file
        while block := source.read(_BLOCK):
            if self._progress:
                self._progress(file.tell() if file.seekable() else 0, size)
            yield block


@contextlib.contextmanager
def open_trace(
    path: str | os.PathLike[str], progress: ReadProgress | None = None, parse: Parse | None = None
) -> Iterator[TraceFile]:
    """A bad file raises FsprofError with the cause: here, or when its events reach the damage."""
    try:
        file = open(path, "rb")  # noqa: SIM115 - the caller's own OSErrors must pass
    except OSError as error:
        raise FsprofError(f"cannot read {path}: {describe(error)}") from None
    with file:
        yield TraceFile(os.fspath(path), file, progress, parse)
