"""The findings as plain data, each with its hot line and that line's source."""

import math
from collections import Counter
from functools import cache
from typing import Any

from forksafe_prof._report.findings import find_all
from forksafe_prof._report.findings.finding import Finding, duration
from forksafe_prof._report.frames import Function
from forksafe_prof._report.model import Job
from forksafe_prof._report.path.following import CriticalPath, largest
from forksafe_prof._report.roles import roles_of
from forksafe_prof._report.sources import source_of
from forksafe_prof._report.thinned import Recent


def describe_findings(path: CriticalPath, recent: Recent | None, with_source: bool) -> list[dict[str, Any]]:
    described = []
    for finding in find_all(path, recent):
        source = None
        if finding.function and finding.cost_ns and not finding.stretch:
            finding.evidence += _figure_in_tables(path.job, finding, finding.function)
        line = finding.hot_line or _hot_line(path, finding)
        finding.hot_line = line = line if line and line.line else None  # an import has no lines
        if line:
            source = source_of([line], path.job.processes).get(line) if with_source else None
            finding.evidence.append(f"hot line: {line}" + (f": {source}" if source else ""))
        described.append(finding.as_data(source))
    return described


def _hot_line(path: CriticalPath, finding: Finding) -> Function | None:
    """The line of its function that is longest on the critical path or, if none is on it, anywhere."""
    if not finding.function:
        return None
    if line := largest((c for c in path.charges if c.end.function == finding.function), lambda c: c.end.line):
        return line
    states = (state for moment in path.moments for state in moment.all_states())
    lines = Counter(state.line for state in states if state.function == finding.function and state.line)
    return max(lines, key=lines.__getitem__, default=None)


def _figure_in_tables(job: Job, finding: Finding, function: Function) -> list[str]:
    """A finding counts only the time that matters to it. Where the tables' figure differs, says why."""
    role = next((role for role in roles_of(job) if set(role.processes) & set(finding.processes[:1])), None)
    is_inside = cache(lambda stack: function in stack.functions())
    inside = {(p, t): t.profile().where(is_inside) for p, t in role.threads} if role else {}
    found = [profile.total().wall_ns for profile in inside.values() if profile.times]
    count = sum(thread.count for (_, thread), profile in inside.items() if profile.times)
    is_said = any(f" {duration(sum(found))}" in line for line in finding.evidence)
    if not role or not found or is_said or math.isclose(sum(found), finding.cost_ns, rel_tol=0.02):
        return []
    threads = f" in {count:,} threads" if count > 1 else ""
    return [
        f"the tables give {function.name} a total of {duration(sum(found))} in {role.name}: they count "
        f"all its time{threads}, with what it calls"
    ]
