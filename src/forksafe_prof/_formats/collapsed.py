"""Writes collapsed stacks, the input of flamegraph.pl: a line of `outer;inner COUNT` for each stack."""

from collections.abc import Callable, Iterable


def recognises(start: bytes) -> bool:
    """The format has no header, so every whole line in the start of a file must be a stack and a count."""
    lines = [line.rpartition(b" ") for line in start.split(b"\n")[:-1]]
    return any(b";" in stack for stack, _, _ in lines) and all(count.isdigit() for _, _, count in lines)


def write_stacks(write: Callable[[bytes], object], stacks: Iterable[tuple[Iterable[str], int]]) -> None:
    """Each stack is its names, from the outermost, and its nanoseconds. The counts are microseconds."""
    for names, time_ns in stacks:
        if microseconds := round(time_ns / 1000):
            write(f"{';'.join(map(_without_separators, names))} {microseconds}\n".encode())


def _without_separators(name: str) -> str:
    """The format has no escapes, so a name cannot hold a line break or a semicolon."""
    return "".join(c if c.isprintable() else " " for c in name).replace(";", ",")
