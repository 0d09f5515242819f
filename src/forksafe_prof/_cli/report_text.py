"""A report as text for the terminal."""

from typing import IO, Any

from forksafe_prof._base.units import format_size
from forksafe_prof._cli import terminal, torch_tables
from forksafe_prof._cli.cells import place, seconds, time_of
from forksafe_prof._report.findings.finding import counted, percent
from forksafe_prof._report.report import Report

_MOST_GPUS = 8
_LEAST_NATIVE_S = 0.005  # of CPU time, to be shown
_MOST_IN_STEPS = 0.9  # past this share of the time, the phases would only repeat the step split
_STRETCHES = {
    "before_s": "before the first whole step",
    "whole_s": "in whole steps",
    "between_s": "between steps",
    "unfinished_s": "in an unfinished last step",
    "after_s": "after the last step",
}


def show_report(report: Report, file: IO[str]) -> None:
    files, hosts = report["files"], report["hosts"]
    if report["are_separate_runs"]:  # a report is long, so this is at its start as well as at its end
        terminal.paragraph(report["notes"][0], "Note: ", file)
        terminal.write_line("", file)
    name = files[0] if len(files) == 1 else counted(len(files), "file")
    where = f" on {len(hosts)} hosts" if len(hosts) > 1 else ""
    processes = counted(report["processes"], "process", "processes")
    terminal.write_line(f"{name}: {seconds(report['duration_s'])}, {processes}{where}", file)
    if report["stretch"]:
        terminal.paragraph(report["stretch"]["text"], "Stretch: ", file)
    for number, finding in enumerate(report["findings"], 1):
        verb = "takes" if finding["kind"] == "hot-spot" else "costs"  # a hot spot's time is no loss
        cost = f" [{verb} {seconds(finding['cost_s'])}]" if finding["cost_s"] else ""
        terminal.write_line("", file)
        terminal.paragraph(finding["title"] + cost, f"{number}. ", file)
        for line in finding["evidence"]:
            terminal.paragraph(line, "   - ", file)
        terminal.paragraph(finding["advice"], "   Try: ", file)
    if not report["findings"]:
        terminal.write_line("", file)
        why = "too much was left out here" if report["thinned"] else "no time went by in this trace"
        terminal.paragraph(f"No findings: {why}.", "", file)
    for role in report["roles"]:
        if not role["idle"]:
            _show_role(role, file)
    if idle_roles := [role for role in report["roles"] if role["idle"]]:
        terminal.write_line("", file)
        for role in idle_roles:
            _show_idle(role, file)
    for gpu in sorted(report["gpus"], key=lambda gpu: -(gpu["idle_s"] or 0))[:_MOST_GPUS]:
        whose = f" of {gpu['role']}" if gpu["role"] else ""
        idle = "idle time unknown, since some of its work was lost"
        if gpu["idle_s"] is not None:
            idle = f"idle {percent(gpu['idle_s'] / (gpu['time_s'] or 1))} of {seconds(gpu['time_s'])}"
        terminal.write_line("", file)
        when = f", in {gpu['recent']['text']}" if gpu["recent"] else ""
        terminal.write_line(f"== {gpu['device']}{whose}{when}: {idle}", file)
        _show_totals(gpu["kernels"], "KERNEL OR COPY", file)
        torch_tables.show_gpu_causes(gpu, file)
    more = len(report["gpus"]) - _MOST_GPUS
    for note in report["notes"] + [f"--json lists {counted(more, 'more GPU')}."] * (more > 0):
        terminal.write_line("", file)
        terminal.paragraph(note, "Note: ", file)


def _name_and_size(role: dict[str, Any]) -> str:
    processes = counted(role["processes"], "process", "processes")
    return f"{terminal.shorten(role['role'], 60)}: {processes}, {seconds(role['time_s'])} in all"


def _show_idle(role: dict[str, Any], file: IO[str]) -> None:
    parts = [_name_and_size(role)]
    if row := max(role["by_self"], key=lambda row: row["self"]["waiting_s"], default=None):
        parts.append(f"waited in {place(row)}")
        if role["running_is_measured"]:
            parts.append(f"ran for {seconds(_cpu_s(role))}")
    terminal.paragraph("; ".join(parts), "Idle: ", file)


def _show_role(role: dict[str, Any], file: IO[str]) -> None:
    terminal.write_line("", file)
    terminal.write_line(f"== {_name_and_size(role)}", file)
    if role["steps"]:
        _show_steps(role["steps"], *time_of(role, "steps"), file)
    time_s, when = time_of(role, "phases")
    if role["phases"] and (not role["steps"] or role["steps"]["whole_s"] < _MOST_IN_STEPS * time_s):
        terminal.paragraph(
            f"{_shares(role['phases'], time_s)} (of all {seconds(time_s)})", f"Phases{when}: ", file
        )
    if busy := [thread for thread in role["native_threads"] if thread["running_s"] >= _LEAST_NATIVE_S]:
        parts = (
            f"{terminal.shorten(thread['name'], 40)} ({thread['count']}) {seconds(thread['running_s'])}"
            for thread in busy
        )
        terminal.paragraph(
            f"{seconds(role['native_running_s'])} of CPU: {', '.join(parts)}", "Native threads: ", file
        )
    _show_memory(role, file)
    if role["by_self"]:
        terminal.paragraph(_what_shares_are_of(role), "Shares: ", file)
    _show_times(role, "by_self", ["self"], file)
    _show_times(role, "by_total", ["total"], file)
    _show_times(role, "by_line", ["self", "total"], file)
    torch_tables.show_modules(role, file)
    torch_tables.show_operators(role, file)
    _show_totals(role["spans"], "SPAN", file)


def _show_steps(steps: dict[str, Any], time_s: float, when: str, file: IO[str]) -> None:
    mean = f" of {seconds(steps['mean_s'])}" if steps["count"] else ""
    longest = seconds(steps["longest_s"]) + (", unfinished" if steps["longest_is_unfinished"] else "")
    terminal.paragraph(
        f"{counted(steps['count'], 'whole step')}{mean} (longest {longest})", f"Steps{when}: ", file
    )
    stretches = (
        f"{seconds(steps[key])} ({percent(steps[key] / time_s)}) {words}"
        for key, words in _STRETCHES.items()
        if steps[key] >= time_s / 200
    )
    terminal.paragraph(", ".join(stretches), f"Of the {seconds(time_s)}: ", file)
    if steps["split"]:
        terminal.paragraph(
            f"{_shares(steps['split'], steps['whole_s'])} (of the time in whole steps)", "Step split: ", file
        )


def _shares(parts: list[dict[str, Any]], whole_s: float) -> str:
    return ", ".join(
        f"{terminal.shorten(part['name'], 60)} {percent(part['time_s'] / whole_s)}" for part in parts
    )


def _cpu_s(times: dict[str, Any]) -> float:
    """Of a role, or of a row's self or total time."""
    return float(times["running_s"] + times["native_running_s"])


def _has_cpu_column(role: dict[str, Any]) -> bool:
    """Where several threads are summed, a share of their time alone does not show where the work is."""
    has_many = role["thread_time_s"] > role["time_s"] or role["native_running_s"] > role["running_s"] / 10
    return bool(has_many and role["running_is_measured"] and _cpu_s(role) >= role["time_s"] / 20)


def _what_shares_are_of(role: dict[str, Any]) -> str:
    time_s, when = time_of(role, "by_self")
    text = f"SELF and TOTAL are of the {seconds(role['thread_time_s'])}"
    if role["thread_time_s"] > time_s:
        text += f" of {counted(role['threads'], 'thread')} together"
    text += when
    return text + (f"; CPU is of the {seconds(_cpu_s(role))} of CPU time" if _has_cpu_column(role) else "")


def _show_memory(role: dict[str, Any], file: IO[str]) -> None:
    memory, parts = role["memory"], []
    for kind in ("private", "proportional", "resident"):
        if memory[f"{kind}_peak_bytes"] is not None:
            start, end, peak = (format_size(memory[f"{kind}_{at}_bytes"]) for at in ("start", "end", "peak"))
            about = "about " * (kind == "private" and memory["private_is_estimated"])
            change = start if start == end else f"{start} to {end}"
            parts.append(f"{kind} {about}{change}" + f" (peak {peak})" * (peak not in (start, end)))
    if parts:
        terminal.paragraph(
            ", ".join(parts), "Memory of the largest: " if role["processes"] > 1 else "Memory: ", file
        )


def _show_times(role: dict[str, Any], table: str, kinds: list[str], file: IO[str]) -> None:
    """Each of `kinds` gets a column for its share. The other columns are of the last."""
    if not (rows := role[table]):
        return
    times = [row[kinds[-1]] for row in rows]
    columns = {f"{kind.upper():>5}": [f"{_share(row[kind], role):>5}" for row in rows] for kind in kinds}
    if _has_cpu_column(role):
        columns["  CPU"] = [f"{percent(min(_cpu_s(time) / _cpu_s(role), 1)):>5}" for time in times]
    columns[" RUNNING"] = [f"{seconds(time['running_s']):>8}" for time in times]
    if role["native_running_s"] >= _LEAST_NATIVE_S:
        columns["  NATIVE"] = [f"{seconds(time['native_running_s']):>8}" for time in times]
    columns[" WAITING"] = [f"{seconds(time['waiting_s']):>8}" for time in times]
    if any(waits := [_main_waits(time) for time in times]):
        columns["FOR"] = waits
    columns["LINE" if table == "by_line" else "FUNCTION"] = [place(row) for row in rows]
    terminal.print_table(list(columns), list(zip(*columns.values(), strict=True)), file)


def _share(time: dict[str, Any], role: dict[str, Any]) -> str:
    return percent((time["running_s"] + time["waiting_s"]) / role["thread_time_s"])


def _main_waits(time: dict[str, Any]) -> str:
    """The one or two states that explain a row's waiting, unless it hardly waits or none is known."""
    if time["waiting_s"] <= time["running_s"] / 20:
        return ""
    longest = sorted(time["waits_s"].items(), key=lambda item: -item[1])[:2]
    waits = [wait for wait, waited_s in longest if waited_s >= time["waiting_s"] / 5]
    return "" if waits == ["other"] else ", ".join(waits)


def _show_totals(totals: list[dict[str, Any]], heading: str, file: IO[str]) -> None:
    rows = [
        (
            f"{row['count']:>5}",
            f"{seconds(row['time_s']):>8}",
            f"{seconds(row['time_s'] / row['count']):>8}",
            terminal.shorten(row["name"], 80),
        )
        for row in totals
    ]
    if rows:
        terminal.print_table(("COUNT", "  IN ALL", "    MEAN", heading), rows, file)
