"""Records which source each process ran, so that a report can tell whether a file still holds it."""

from collections.abc import Mapping
from pathlib import Path

from forksafe_prof._base.source import is_source_name, read_source
from forksafe_prof._formats.conventions import SOURCE_FILE
from forksafe_prof._formats.sink import Sink, Track


class SourceExporter:
    """Reads each file once, however many processes ran it."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[str, int]] = {}  # the hash, and when the file last changed

    def write(
        self, sink: Sink, track: Track, time_ns: int, files: Mapping[str, str], started_ns: int
    ) -> None:
        """`files` has the hash of each cell, and an empty one for the rest."""
        for file, cell_sha256 in sorted(files.items()):
            if cell_sha256 or is_source_name(file):
                args = {"file": file, "sha256": cell_sha256 or self._hash_of(file, started_ns)}
                sink.event(track, time_ns, {"ph": "M", "name": SOURCE_FILE, "args": args})

    def _hash_of(self, file: str, started_ns: int) -> str:
        """A file that changed after `started_ns` (Unix time) gets none: either version may have run."""
        if file not in self._found:
            self._found[file] = _inspect(file)
        sha256, changed_ns = self._found[file]
        return sha256 if changed_ns < started_ns else ""


def _inspect(file: str) -> tuple[str, int]:
    if not (source := read_source(file)):
        return "", 0
    try:  # a deployment can switch a link or a folder to other files, which may be older than the program
        switches = [_switched_ns(path) for path in (Path(file), *Path(file).parents)]
    except OSError:
        return "", 0
    return source.sha256(), max(source.changed_ns, *switches)


def _switched_ns(path: Path) -> int:
    """A new entry sets both of a folder's times. Its own renaming sets only the one."""
    status = path.lstat()
    return status.st_ctime_ns if path.is_symlink() or status.st_ctime_ns != status.st_mtime_ns else 0
