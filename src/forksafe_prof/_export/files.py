"""Writes a trace file so that its name never shows a partial one."""

import contextlib
import gzip
import os
from collections.abc import Callable, Iterator

from forksafe_prof._output import temporary_beside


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
