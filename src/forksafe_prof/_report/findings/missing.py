"""What the trace should hold and does not. It has no cost, so it comes last."""

import re
from collections.abc import Iterator

from forksafe_prof._formats.conventions import COLLECTOR_OK, THINNING_NOTE
from forksafe_prof._report.findings.finding import Finding, counted, listed
from forksafe_prof._report.model import Job, Process

_MOST_LINES = 8
_LONGEST_LINE = 2000
_LOSS = re.compile(r"stopped|dropped|missing|no ring|did not finish")
_THINNING = re.compile(rf"{THINNING_NOTE}[^;]*(; )?")
_ADVICE = {
    "skipped": "Arm the job before it starts its workers; `fsprof doctor` checks the set-up.",
    "busy": "Capture again once the other capture has ended.",
    "unresponsive": "`fsprof stacks` shows the state of a process that does not answer.",
}
_OTHERWISE = "Mend the cause and capture again. Until then, a finding may be missing or wrong."


def find(job: Job) -> Iterator[Finding]:
    by_reason: dict[str, list[Process]] = {}
    for process in job.processes:
        if reason := _reason(process):
            by_reason.setdefault(reason, []).append(process)
    processes = [process for found in by_reason.values() for process in found]
    hosts = [host for host in job.hosts if is_in_trouble(host)]
    if not processes and not hosts:
        return
    evidence = [f"host {host.get('host')}: {reason_of(host) or host.get('outcome')}" for host in hosts]
    for reason, found in by_reason.items():
        evidence.append(f"{listed([f'{job.name_of(p)} (pid {p.pid})' for p in found], 3)}: {reason}")
    if len(evidence) > _MOST_LINES:
        evidence[_MOST_LINES:] = [f"and {len(evidence) - _MOST_LINES} more; see `fsprof` in the trace"]
    evidence = [line[:_LONGEST_LINE] for line in evidence]
    parts = [counted(len(hosts), "host")] if hosts else []
    parts += [counted(len(processes), "process", "processes")] if processes else []
    outcome = str(processes[0].facts.get("outcome")) if processes and not hosts else ""
    title = f"Data is missing for {' and '.join(parts)}"
    yield Finding("missing-data", title, 0, evidence, _ADVICE.get(outcome, _OTHERWISE), processes)


def is_in_trouble(host: dict[str, object]) -> bool:
    """A host's reason can also be a remark, such as when a snapshot ends. The report's notes have those."""
    return host.get("outcome", "traced") != "traced" or bool(_LOSS.search(reason_of(host)))


def reason_of(host: dict[str, object]) -> str:
    """Less what it says of thinning, which is no loss, and which the report tells in its own note."""
    return _THINNING.sub("", str(host.get("reason") or "")).strip("; ")


def _reason(process: Process) -> str:
    facts = process.facts
    outcome, reason = facts.get("outcome", "traced"), str(facts.get("reason") or "")
    if outcome not in ("traced", "exited"):
        return f"{outcome}: {reason}" if reason else str(outcome)
    # GPU work that is under way as the window closes counts as dropped, and is no loss.
    is_loss = facts.get("gpu_lost") or "dropped" in reason or "had not finished" not in reason
    if facts.get("dropped") and is_loss:
        return reason or f"{facts['dropped']} events were dropped"
    # A collector that had nothing to record is not "ok" either. Its state is a loss only if the process's
    # reason repeats it.
    collectors = facts["collectors"] if isinstance(facts.get("collectors"), dict) else {}
    losses = {name: str(state) for name, state in collectors.items() if state and state != COLLECTOR_OK}
    return "; ".join(f"{name}: {state}" for name, state in losses.items() if state in reason)
