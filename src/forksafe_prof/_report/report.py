"""A job's findings and tables as plain data: what --json prints, and what the terminal and the page show."""

from typing import Any

from forksafe_prof._base.units import format_duration
from forksafe_prof._export.results import cut_stack_notes
from forksafe_prof._report import intervals, model, stretch, tables, thinned, thinned_notes
from forksafe_prof._report.diff import two_runs
from forksafe_prof._report.findings import cores, missing
from forksafe_prof._report.findings.describing import describe_findings
from forksafe_prof._report.findings.finding import percent
from forksafe_prof._report.model import Job, Process
from forksafe_prof._report.path.following import CriticalPath
from forksafe_prof._report.roles import roles_of

Report = dict[str, Any]
_MOST_REMARKS = 8
_LEAST_SAVING_SHARE = 0.05


def make_report(job: Job, rows: int = 10, with_source: bool = True) -> Report:
    path = CriticalPath(job)
    recent = thinned.recent(job)
    apart = two_runs.remarks(job.files, two_runs.entries_of(job))
    return {
        "files": job.files,
        "duration_s": job.duration_ns / 1e9,
        "stretch": stretch.describe(job),
        "processes": sum(process.count for process in job.processes if process.is_python),
        "hosts": sorted({process.host for process in job.processes} - {""}),
        "findings": describe_findings(path, recent, with_source),
        **_tables(job, recent, rows, with_source),
        "are_separate_runs": bool(apart),
        "thinned": thinned_notes.describe(job, recent),
        "notes": _notes(job, apart + thinned_notes.notes(job, recent), cores.notes(path)),
    }


def with_rows(job: Job, report: Report, rows: int, with_source: bool) -> Report:
    """Makes only its tables again, since the findings take longer."""
    return report | _tables(job, thinned.recent(job), rows, with_source)


def _tables(job: Job, recent: thinned.Recent | None, rows: int, with_source: bool) -> Report:
    return {
        "roles": [tables.describe_role(job, recent, role, rows, with_source) for role in roles_of(job)],
        "gpus": [tables.describe_device(job, recent, device, rows, with_source) for device in job.devices],
    }


def _notes(job: Job, first: list[str], more: list[str]) -> list[str]:
    remarks = (missing.reason_of(host) for host in job.hosts if not missing.is_in_trouble(host))
    phrases = first + list(dict.fromkeys(filter(None, remarks)))[:_MOST_REMARKS] + more
    phrases += cut_stack_notes(_sum_ns(job, "cut_us"))
    if torn_ns := _sum_ns(job, "torn_us"):
        phrases.append(
            f"for {format_duration(torn_ns)} a stack was torn: it changed while it was read, "
            "so its outer frames are unsure"
        )
    for process in sorted(job.processes, key=_saving_share)[-1:]:
        if (share := _saving_share(process)) >= _LEAST_SAVING_SHARE:
            phrases.append(
                f"saving operators took {percent(share)} of the time of {job.name_of(process)}. The tables "
                "of functions and lines count that where it happened; capture without --ops for true times"
            )
    notes = [f"{phrase[0].upper()}{phrase[1:]}." for phrase in phrases]
    sources = {process.source for process in job.processes if process.is_python and process.life_ns}
    if sources and not sources & {model.SAMPLES, model.CALLS}:
        notes.append(
            "This trace has no Python stacks, so spans and operators stand in for functions, "
            "and pools and start-up are not checked."
        )
    if any(process.threads and not process.has_cpu_clock for process in job.processes):
        notes.append(
            "This trace has no CPU clock for its threads. Only known waits, such as sleep and acquire, "
            "count as waiting."
        )
    if job.stacks.is_full:
        notes.append("It has too many different stacks to keep. The time of some is given to their callers.")
    elif job.line_stacks.is_full:
        notes.append("It has too many different lines to keep. The time of some is given to their callers.")
    return notes


def _saving_share(process: Process) -> float:
    return intervals.length(process.rows(model.SAVES)) / max(process.life_ns, 1)


def _sum_ns(job: Job, key: str) -> int:
    found = (process.facts.get(key) for process in job.processes)
    return round(1000 * sum(us for us in found if isinstance(us, int | float) and 0 < us < 1e15))
