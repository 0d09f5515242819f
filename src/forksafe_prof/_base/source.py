"""Reads Python source by a name that a code object or a trace gave, which may be anything."""

import os
import stat
from importlib.util import decode_source
from typing import NamedTuple

try:  # Up to 3.12.3, hashlib's import crashes an embedded Python that has been finalised and started again.
    from _sha2 import sha256  # type: ignore[import-not-found, unused-ignore]
except ImportError:  # on 3.11, and in builds that have only OpenSSL's hashes
    from hashlib import sha256

_LARGEST = 4 << 20
# A cell has no file. The kernel that displays a report puts its cells in a folder, which this names.
CELLS_VARIABLE = "FSPROF_CELLS"


class SourceFile(NamedTuple):
    content: bytes
    changed_ns: int  # Unix time

    def sha256(self) -> str:
        return str(sha256(self.content).hexdigest())

    def lines(self) -> list[str]:
        """As the interpreter numbers them: `str.splitlines` would also break at a form feed."""
        try:
            return decode_source(self.content).split("\n")
        except (SyntaxError, ValueError, LookupError):
            return []


def is_source_name(path: str) -> bool:
    """A relative name starts from the program's folder and not from ours."""
    return path.endswith(".py") and os.path.isabs(path)


def read_source(path: str) -> SourceFile | None:
    """None unless the name, and what its links lead to, is a regular `.py` file of a bounded size."""
    if path.startswith("Cell ") and os.sep not in path and (folder := os.environ.get(CELLS_VARIABLE)):
        path = os.path.join(folder, f"{path}.py")
    try:
        if not is_source_name(path) or not is_source_name(target := os.path.realpath(path)):
            return None
        # Merely opening a device can have effects. The flags and the second check are for a swap in between.
        if not stat.S_ISREG(os.lstat(target).st_mode):
            return None
        with open(os.open(target, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST:
                return None
            content = file.read(status.st_size)
            # Not the time of modification, which `cp -p` and rsync set back. Taken last, to cover the read.
            return SourceFile(content, os.fstat(file.fileno()).st_ctime_ns)
    except (OSError, ValueError):
        return None
