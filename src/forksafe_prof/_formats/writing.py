"""Writes a trace file so that its name never shows a partial one."""

import contextlib
import gzip
import os
from collections.abc import Callable, Iterator
from typing import IO

from forksafe_prof._base.output import check_replaceable
from forksafe_prof._formats.chrome.writer import ChromeWriter
from forksafe_prof._formats.free_space import Margin
from forksafe_prof._formats.perfetto.writer import PftraceWriter
from forksafe_prof._formats.sink import Args, TraceWriter
from forksafe_prof._formats.sorting import SortBuffer
from forksafe_prof._formats.temporaries import temporary_in

# Sorting this much holds the GIL, and after a `trace()` block the program's other threads wait for it.
_SORT_BYTES = 16_000_000
_SORT_CHUNK_BYTES = 64_000


@contextlib.contextmanager
def open_writer(path: str, header: Args, zero_ns: int, margin: Margin | None = None) -> Iterator[TraceWriter]:
    """The ending picks the format. `zero_ns` becomes time 0. Call the writer's `close` inside the block."""
    margin = margin or Margin()
    with replacing(path, check_replaceable, margin) as write:
        if path.lower().endswith(".pftrace"):
            buffer = SortBuffer(lambda: _unnamed_file_beside(path, margin), _SORT_BYTES, _SORT_CHUNK_BYTES)
            with contextlib.closing(buffer):
                yield PftraceWriter(write, header, zero_ns, buffer)
        else:
            yield ChromeWriter(write, header, zero_ns)


def _unnamed_file_beside(path: str, margin: Margin) -> IO[bytes]:
    """That folder has room for a trace, whereas /tmp is often memory."""
    with temporary_in(os.path.dirname(os.path.realpath(path))) as name:
        file = margin.create(name)
        os.unlink(name)
    return file


@contextlib.contextmanager
def replacing(path: str, check: Callable[[str], None], margin: Margin) -> Iterator[Callable[[bytes], object]]:
    """Yields the `write` of a temporary file, which becomes `path` if the block ends without an error.

    `check` raises OSError if what is at a path must not be replaced.
    """
    target = os.path.realpath(path)
    check(target)  # so as not to do all the work in vain
    with temporary_in(os.path.dirname(target)) as temporary:
        try:
            with margin.create(temporary) as file:
                if path.lower().endswith(".gz"):
                    with gzip.GzipFile("", "wb", 1, file) as packed:
                        yield packed.write
                else:
                    yield file.write
                file.flush()
                os.fsync(file.fileno())  # the spool is deleted next
            check(target)  # the job may have written it meanwhile
            os.replace(temporary, target)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise
