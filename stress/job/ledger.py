"""What the job really did, told through a plain file that the profiler knows nothing of."""

import os
import time

from forksafe_prof import span


def path(name: str) -> str:
    return f"{os.environ['STRESS_FOLDER']}/{name}"


def has(marker: str) -> bool:
    return os.path.lexists(path(marker))


def announce(marker: str) -> None:
    """A link is made atomically, so the harness never sees the marker without the pid."""
    os.symlink(str(os.getpid()), path(marker))


def write(*records: tuple[object, ...]) -> None:
    """Opens the file each time, because daemons close every descriptor.

    SIGKILL can cut a write short, so a record starts its own line and counts only with its final dot.
    """
    fd = os.open(path("ledger"), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    os.write(fd, "".join(f"\n{' '.join(map(str, record))} ." for record in records).encode())
    os.close(fd)


class Numbered:
    """One writer's numbered spans. Each is entered in the ledger only after the profiler has had it."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.next = 0

    def take(self) -> tuple[int, span]:
        self.next += 1
        return self.next - 1, span("numbered", key=self.key, n=self.next - 1)

    def record(self, n: int, began_ns: int, ended_ns: int, is_open: bool = False) -> tuple[object, ...]:
        return "span", self.key, n, os.getpid(), began_ns, ended_ns, int(is_open)

    def write(self, count: int) -> None:
        records = []
        for _ in range(count):
            n, numbered = self.take()
            began_ns = time.monotonic_ns()
            with numbered:
                pass
            records.append(self.record(n, began_ns, time.monotonic_ns()))
        write(*records)

    def leave_open(self) -> span:
        """For the span that a process dies in. The caller keeps it referenced."""
        n, numbered = self.take()
        began_ns = time.monotonic_ns()
        numbered.__enter__()
        write(self.record(n, began_ns, time.monotonic_ns(), is_open=True))
        return numbered
