"""Says how coarse a thinned trace is, and what was left out of it."""

from collections import Counter
from typing import Any

from forksafe_prof._formats.conventions import SPAN_CATEGORY, THINNING_NOTE
from forksafe_prof._report import intervals, stretch, thinned
from forksafe_prof._report.findings.finding import counted, duration, listed
from forksafe_prof._report.model import Job
from forksafe_prof._report.thinned import Need, Recent

_MOST_NAMED = 3
_LONGEST_NAME = 60
_ON_RECENT = {
    Need.STACKS: ["findings", "functions"],
    Need.LOOP: ["steps", "phases"],
    Need.SPANS: ["steps"],
    Need.OPERATORS: ["operators' shapes"],
    Need.OPERATOR_NAMES: ["operators"],
    Need.GPU: ["GPUs"],
}


def describe(job: Job, recent: Recent | None) -> dict[str, Any] | None:
    """Times are from the start of the trace."""
    if not any(process.blurred or process.left_out or process.count > 1 for process in job.processes):
        return None
    zero_ns = (job.whole or job).start_ns
    coarse = [process.blurred for process in job.processes if process.blurred]
    start_ns, end_ns = intervals.extent(sorted(coarse)) or (0, 0)
    times = {"from_s": (start_ns - zero_ns) / 1e9, "to_s": (end_ns - zero_ns) / 1e9}
    events, total_ns = _left_out(job)
    return {
        "coarse": times | {"period_s": max(it.period_ns for it in coarse) / 1e9} if coarse else None,
        "left_out": [
            {"category": key[0], "name": key[1], "count": count, "time_s": total_ns[key] / 1e9}
            for key, count in events.most_common()
        ],
        "recent_from_s": (recent.start_ns - zero_ns) / 1e9 if recent else None,
    }


def _left_out(job: Job) -> tuple[Counter[tuple[str, str]], Counter[tuple[str, str]]]:
    events: Counter[tuple[str, str]] = Counter()
    total_ns: Counter[tuple[str, str]] = Counter()
    for lost in (lost for process in job.processes for lost in process.left_out):
        events[lost.category, lost.name] += lost.events
        total_ns[lost.category, lost.name] += lost.total_ns
    return events, total_ns


def notes(job: Job, recent: Recent | None) -> list[str]:
    """One phrase, or none."""
    parts = [part for part in (_coarse(job), _lost(job, recent), _folded(job)) if part]
    return [f"{THINNING_NOTE}, {'. Also, '.join(parts)}"] if parts else []


def _coarse(job: Job) -> str:
    coarse = {process: process.blurred for process in job.processes if process.blurred}
    if not (extent := intervals.extent(sorted(coarse.values()))):
        return ""
    period_ns = max(it.period_ns for it in coarse.values())
    text = f"the timeline has one sample every {duration(period_ns)} {stretch.times_in_words(job, *extent)}"
    if all(it == (process.whole or process).blurred for process, it in coarse.items()):
        return f"{text}; the tables of functions and lines count every sample that was taken"
    samples = counted(max(round((extent[1] - extent[0]) / period_ns), 1), "sample")
    return f"{text}, so shares in that time rest on about {samples} of each thread"


def _lost(job: Job, recent: Recent | None) -> str:
    lost = [it for process in job.processes for it in process.left_out]
    if not (extent := intervals.extent(sorted(lost))):
        return ""
    events, _ = _left_out(job)
    about = "about " * any(
        process.left_out != (process.whole or process).left_out for process in job.processes
    )
    names = [f"{name[:_LONGEST_NAME]} ({count:,})" for (_, name), count in events.most_common()]
    text = (
        f"{about}{counted(events.total(), 'event')} {stretch.times_in_words(job, *extent)} "
        f"{'is' if events.total() == 1 else 'are'} left out: {listed(names, _MOST_NAMED)}"
    )
    if any(category in (SPAN_CATEGORY, "cpu_op") for category, name in events if name != thinned.STEP_NAME):
        text += f"; the tables of spans and operators {'estimate' if about else 'count'} theirs"
    topics = [topic for need, it in _ON_RECENT.items() if thinned.lacks(job.processes, need) for topic in it]
    if not topics:
        return text
    *first, last = dict.fromkeys(topics)
    what = f"{', '.join(first)} and {last}" if first else last
    if recent:
        return f"{text}. Where that matters, {what} are told from {stretch.last_in_words(recent.job)}"
    return f"{text}. Where that matters, {what} are incomplete or not shown"


def _folded(job: Job) -> str:
    folded = [process.count for process in job.processes if process.count > 1]
    if not folded:
        return ""
    about = "about " * any(p.count != (p.whole or p).count for p in job.processes)
    return f"{about}{sum(folded):,} workers that came and went are shown as {len(folded):,}"
