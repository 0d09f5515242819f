"""Writes a trace file so that its name never shows a partial one."""

import contextlib
import gzip
import os
from collections.abc import Callable, Iterator
from typing import IO

from forksafe_prof._base.output import temporary_beside
from forksafe_prof._formats.chrome.writer import ChromeWriter
from forksafe_prof._formats.perfetto.writer import PftraceWriter
from forksafe_prof._formats.sink import Args, TraceWriter
from forksafe_prof._formats.sorting import SortBuffer

# Sorting this much holds the GIL, and after a `trace()` block the program's other threads wait for it.
_SORT_BYTES = 16_000_000
_SORT_CHUNK_BYTES = 64_000


@contextlib.contextmanager
def open_writer(path: str, header: Args, zero_ns: int) -> Iterator[TraceWriter]:
    """The ending picks the format. `zero_ns` becomes time 0. Call the writer's `close` inside the block."""
    with replacing(path) as write:
        if path.lower().endswith(".pftrace"):
            buffer = SortBuffer(lambda: _unnamed_file_beside(path), _SORT_BYTES, _SORT_CHUNK_BYTES)
            with contextlib.closing(buffer):
                yield PftraceWriter(write, header, zero_ns, buffer)
        else:
            yield ChromeWriter(write, header, zero_ns)


def _unnamed_file_beside(path: str) -> IO[bytes]:
    """That folder has room for a trace, whereas /tmp is often memory."""
    name = temporary_beside(os.path.realpath(path))
    file = open(name, "x+b")  # noqa: SIM115 - the caller closes it
    os.unlink(name)
    return file


@contextlib.contextmanager
def replacing(path: str) -> Iterator[Callable[[bytes], object]]:
    """Yields the `write` of a temporary file, which becomes `path` if the block ends without an error."""
    target = os.path.realpath(path)
    temporary = temporary_beside(target)
    try:
        with open(temporary, "xb") as file:
            if path.lower().endswith(".gz"):
                with gzip.GzipFile("", "wb", 1, file) as packed:
                    yield packed.write
            else:
                yield file.write
            file.flush()
            os.fsync(file.fileno())  # the spool is deleted next
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
