"""A report's tables of modules, of operators, and of what launched a GPU's work."""

from typing import IO, Any

from forksafe_prof._cli import terminal
from forksafe_prof._cli.cells import place, seconds, time_of
from forksafe_prof._report.findings.finding import percent

_LONGEST = 100


def show_modules(role: dict[str, Any], file: IO[str]) -> None:
    def share(time_s: float) -> str:
        return f"{percent(time_s / role['thread_time_s']):>5}"

    rows = [
        (share(row["self_s"]), share(row["total_s"]), f"{seconds(row['self_s']):>9}", _module(row))
        for row in role["modules"]
    ]
    if rows:
        terminal.print_table((" SELF", "TOTAL", "SELF TIME", "MODULE (FORWARD)"), rows, file)


def show_operators(role: dict[str, Any], file: IO[str]) -> None:
    for table, heading in (("operators", "OPERATOR"), ("operators_by_shape", "OPERATOR AND SHAPES")):
        rows = [
            (
                f"{row['count']:>5}",
                f"{seconds(row['self_s']):>9}",
                f"{seconds(row['self_s'] / row['count']):>8}",
                terminal.shorten(f"{row['name']} {row.get('shapes', '')}", _LONGEST),
            )
            for row in role[table]
        ]
        if rows:
            terminal.print_table(
                ("COUNT", "SELF TIME", "    MEAN", heading + time_of(role, table)[1].upper()), rows, file
            )


def show_gpu_causes(gpu: dict[str, Any], file: IO[str]) -> None:
    lines = ("LINE" if gpu["has_lines"] else "FUNCTION") + " (FROM SAMPLES)" * gpu["lines_are_sampled"]
    for table, heading, name_of in (
        ("by_operator", "OPERATOR", _name),
        ("by_span", "SPAN", _name),
        ("by_module", "MODULE", _module),
        ("by_line", lines, _line),
    ):
        rows = [(f"{seconds(r['time_s']):>8}", f"{seconds(r['copy_s']):>8}", name_of(r)) for r in gpu[table]]
        if rows:
            terminal.print_table((" KERNELS", "  COPIES", f"LAUNCHED BY {heading}"), rows, file)


def _name(row: dict[str, Any]) -> str:
    return terminal.shorten(row["name"], _LONGEST)


def _module(row: dict[str, Any]) -> str:
    return _name(row) + (f" ({terminal.shorten(row['class'], _LONGEST)})" if row["class"] else "")


def _line(row: dict[str, Any]) -> str:
    is_near = row["near_s"] > (row["time_s"] + row["copy_s"]) / 2
    return f"near {place(row)}" if is_near else place(row)
