"""Memory that keeps growing: new memory that is never given back, or copies of a parent's pages."""

from collections.abc import Callable, Iterator
from itertools import accumulate

from forksafe_prof._base.units import SECOND_NS, format_size
from forksafe_prof._formats.conventions import ANONYMOUS, PRIVATE, RESIDENT
from forksafe_prof._report import model
from forksafe_prof._report.findings.finding import Finding, counted, duration, listed
from forksafe_prof._report.growth import Growth, copied_memory, new_memory
from forksafe_prof._report.growth_cause import cause_of
from forksafe_prof._report.memory import Series
from forksafe_prof._report.model import Job

_KIND = "memory-growth"
_LEAST_BYTES = 70e6  # in the processes of one kind that are alive together
_MOST_SEARCHED = 16  # processes, for the cause


def find(job: Job) -> Iterator[Finding]:
    single = (process for process in job.processes if process.count == 1)  # else the readings are of many
    for family in model.by_work(p for p in single if p.rows(RESIDENT) or p.rows(ANONYMOUS)):
        yield from _finding(job, [g for g in map(new_memory, family) if g], _explain_new)
        yield from _finding(job, [g for g in map(copied_memory, family) if g], _explain_copies)


def _finding(job: Job, growths: list[Growth], explain: Callable[[Growth, str], Finding]) -> Iterator[Finding]:
    changes = [(g.process.start_ns, g.size) for g in growths] + [(g.process.end_ns, -g.size) for g in growths]
    together = max(accumulate(size for _, size in sorted(changes)), default=0)
    if together < _LEAST_BYTES:
        return
    growths.sort(key=lambda growth: -growth.size)
    processes = [growth.process for growth in growths]
    finding = explain(growths[0], model.name_of_family(processes))
    finding.processes = processes
    if len(growths) > 1:
        finding.evidence.append(
            f"{counted(len(growths), 'process', 'processes')} grew like this; "
            f"those that ran together, by {format_size(together)} in all"
        )
    finding.function, finding.hot_line, suspects = cause_of(growths[:_MOST_SEARCHED], job)
    if finding.function:
        finding.title += f", while {finding.function} runs"
    if line := finding.hot_line:
        finding.evidence.append(f"it grew while line {line.line} of {line.name} ran")
    if suspects:
        names = listed(list(map(str, suspects)))
        finding.evidence.append(f"the trace cannot tell which of these makes it grow: {names}")
    yield finding


def _explain_new(growth: Growth, name: str) -> Finding:
    length_ns, first = growth.end_ns - growth.start_ns, growth.course.at(growth.start_ns)
    is_anonymous = bool(growth.process.rows(ANONYMOUS))
    rate = f"{format_size(growth.size * SECOND_NS / length_ns)} a second"
    what = "keeps taking new memory" if is_anonymous else "keeps growing in resident size"
    evidence = [
        f"the {'anonymous memory' if is_anonymous else 'resident size'} of {growth.process.role} rose "
        f"steadily from {format_size(first)} to {format_size(first + growth.size)}, and did not level off",
        "these are new pages, not copies of a parent's or pages of a file"
        if is_anonymous
        else "this trace has only the resident size, which also grows when mapped files are read",
    ]
    advice = (
        "If it need not keep all that, it is a leak: look for a list, dict or cache that only grows, "
        "and bound it or write its contents out. tracemalloc shows which objects they are."
    )
    title = f"{name} {what}: {format_size(growth.size)} in {duration(length_ns)}, or {rate}"
    return Finding(_KIND, title, 0, evidence, advice)


def _explain_copies(growth: Growth, name: str) -> Finding:
    def change(counter: str) -> str:
        series = Series.of(growth.process, counter)
        return f"from {format_size(series.at(growth.start_ns))} to {format_size(series.at(growth.end_ns))}"

    length = duration(growth.end_ns - growth.start_ns)
    title = f"{name} copies its parent's memory by copy-on-write: {format_size(growth.size)} in {length}"
    evidence = [
        f"the private memory of {growth.process.role} rose {change(PRIVATE)}, "
        f"and its resident size went {change(RESIDENT)}",
        "a forked child shares its parent's pages until it writes to them, "
        "and even reading a Python object writes its reference count",
    ]
    advice = (
        "Keep large data that workers read in a few flat buffers, such as NumPy or Arrow arrays or one bytes "
        "object, and not in many Python objects. Call gc.freeze() before forking, so that collections "
        "leave it alone."
    )
    return Finding(_KIND, title, 0, evidence, advice)
