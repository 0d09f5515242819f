"""Temporary files beside an output, and how those of a killed command are found again.

Each has a *note* in FSPROF_DIR that holds its path. Its maker keeps the note locked, and the kernel ends that
lock however the process ends. So a note that can be locked is of a file that nobody will finish.
An unnamed file (O_TMPFILE) would need no note, but NFS has none.
"""

import contextlib
import os
from collections.abc import Iterator

from forksafe_prof._base import fsprof_dir

_PREFIX, _ENDING = ".fsprof-", ".tmp"
_NOTE_PREFIX = "temporary-"
_LONGEST_PATH = 4096


def prepare() -> None:
    """Creates FSPROF_DIR, for a command that writes a file without having taken a capture on this host.

    `temporary_in` does not, since it also runs in programs, which may have changed their root or folder.
    """
    with contextlib.suppress(fsprof_dir.DirectoryError):
        fsprof_dir.prepare(fsprof_dir.locate())


@contextlib.contextmanager
def temporary_in(folder: str) -> Iterator[str]:
    """Yields an unused path. The block makes a file or folder there, and then renames or removes it."""
    token = os.urandom(6).hex()
    path = os.path.join(folder, f"{_PREFIX}{token}{_ENDING}")
    with contextlib.ExitStack() as noted:
        # A trace is still worth writing if FSPROF_DIR is full, missing or unsafe.
        with contextlib.suppress(OSError, fsprof_dir.DirectoryError):
            fsprof_dir.check_writable(directory := fsprof_dir.locate())
            note = noted.enter_context(open(f"{directory}/{_NOTE_PREFIX}{token}", "xb", buffering=0))
            noted.callback(_unlink, note.name)
            # Unlike flock, this lock does not pass to a child that the program forks meanwhile.
            os.lockf(note.fileno(), os.F_TLOCK, 0)
            note.write(os.fsencode(os.path.abspath(path)))
        yield path


def remove_left_behind(directory: str) -> None:
    """Call it only outside `temporary_in`, since a process's own locks do not keep it out."""
    try:
        names = os.listdir(directory) if fsprof_dir.inspect(directory) else []
    except (OSError, fsprof_dir.DirectoryError):
        return
    for name in names:
        if name.startswith(_NOTE_PREFIX):
            # After an error the note stays, for another try. That includes finding it locked.
            with contextlib.suppress(OSError), open(f"{directory}/{name}", "r+b") as note:
                os.lockf(note.fileno(), os.F_TLOCK, 0)
                path = os.fsdecode(note.read(_LONGEST_PATH))
                if os.path.basename(path) == f"{_PREFIX}{name.removeprefix(_NOTE_PREFIX)}{_ENDING}":
                    _remove(path)
                os.unlink(note.name)


def _remove(path: str) -> None:
    if os.path.isdir(path):
        import shutil  # not at the top: a program's own export would pay for it

        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _unlink(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
