"""Writes a trace file so that its name never shows a partial one."""

import contextlib
import gzip
import os
from collections.abc import Callable, Iterator

from forksafe_prof._base.output import temporary_beside
from forksafe_prof._formats.chrome.writer import ChromeWriter
from forksafe_prof._formats.perfetto.writer import PftraceWriter
from forksafe_prof._formats.sink import Args, TraceWriter
from forksafe_prof._formats.sorting import Sorter


@contextlib.contextmanager
def open_writer(path: str, header: Args, zero_ns: int) -> Iterator[TraceWriter]:
    """The ending picks the format. `zero_ns` becomes time 0. Call the writer's `close` inside the block."""
    with replacing(path) as write:
        if path.lower().endswith(".pftrace"):
            with contextlib.closing(Sorter(path)) as sorter:
                yield PftraceWriter(write, header, zero_ns, sorter)
        else:
            yield ChromeWriter(write, header, zero_ns)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[Callable[[bytes], object]]:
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
