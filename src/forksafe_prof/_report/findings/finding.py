"""A finding, and the words that findings share."""

from dataclasses import dataclass, field
from typing import Any

from forksafe_prof._report import frames, stretch
from forksafe_prof._report.frames import Function
from forksafe_prof._report.model import Job, Process
from forksafe_prof._report.stacks import Profile, Time


@dataclass(eq=False)
class Finding:
    kind: str
    title: str
    cost_ns: int  # about how much sooner the traced stretch would have ended without it
    evidence: list[str]
    advice: str
    processes: list[Process] = field(default_factory=list)  # where the cause is
    function: Function | None = None
    hot_line: Function | None = None  # its `line` is the one that ran
    is_outside: bool = False  # the cause is not the job's own
    # If it was found in the recent stretch of a thinned trace: that, and the least that it costs in all.
    stretch: Job | None = None
    whole_cost_ns: int = 0

    @property
    def weight_ns(self) -> int:
        """What it is ranked by."""
        return self.whole_cost_ns or self.cost_ns

    def as_data(self, source: str | None) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "title": self.title,
            "cost_s": self.cost_ns / 1e9,
            "stretch": stretch.describe(self.stretch) if self.stretch else None,
            "evidence": self.evidence,
            "advice": self.advice,
            "processes": [{"pid": p.pid, "host": p.host, "role": p.role} for p in self.processes],
            "function": self.function._asdict() if self.function else None,
            "hot_line": self.hot_line._asdict() | {"source": source} if self.hot_line else None,
        }


@dataclass
class Cause:
    """The function that took most of a profile."""

    function: Function
    time: Time
    share: float
    detail: str

    def __str__(self) -> str:
        return f"{percent(self.share)} of that time in {self.function}"


def cause_in(profile: Profile, whole_ns: int = 0) -> Cause | None:
    """Its share is of `whole_ns`, or else of the profile."""
    for function, time in profile.by_owner().items():
        share = time.wall_ns / max(whole_ns, profile.total().wall_ns, 1)
        return Cause(function, time, share, detail_of(profile, function))
    return None


def detail_of(profile: Profile, function: Function) -> str:
    inside = profile.where(lambda stack: (stack.own or stack.function) == function)
    whole = inside.total()
    text = f"{function} took {duration(whole.wall_ns)}"
    if profile.is_measured:
        text += f", and ran on a CPU for {duration(whole.cpu_ns)} of it"
    if whole.native_ns > whole.wall_ns / 10:
        text += f"; native threads ran for {duration(whole.native_ns)} meanwhile"
    for leaf, time in inside.by_self().items():
        if leaf != function and time.wall_ns > whole.wall_ns / 2:
            text += f"; {percent(time.wall_ns / whole.wall_ns)} was in {leaf}"
        break
    return text


def rests_on(seen_ns: int, whole_ns: int) -> list[str]:
    """Evidence for a cause that was looked for in only a part of the time."""
    if seen_ns in (0, whole_ns):
        return []
    return [f"the cause is told from the {duration(seen_ns)} of that time whose samples are fine enough"]


def task_of(work: Profile) -> Function | None:
    """The outermost of the user's functions in the workers."""
    tasks = work.unmarked(frames.SPAWN).by(
        lambda stack: [f for f in stack.functions() if f.is_own_code()][:1]
    )
    return next(iter(tasks), None)


def mostly_waits(time: Time) -> bool:
    """Queueing for a core or the GIL is not such a wait, and nor is the time that native threads work for it.

    A trace with no states cannot tell queueing apart. The threshold is low, so that even there, code which
    only competes for a busy machine's cores stays above it.
    """
    queued_ns = time.waited_ns("core") + time.waited_ns("gil")
    return time.all_cpu_ns < 0.12 * (time.wall_ns - queued_ns)


def percent(share: float) -> str:
    return f"{100 * share:.0f}%"


def duration(ns: float) -> str:
    for unit, size in (("ns", 1), ("us", 1e3), ("ms", 1e6)):
        if ns < 999.5 * size:
            return f"{ns / size:.3g} {unit}" if ns else "0 ms"
    return f"{ns / 1e9:.3g} s" if ns < 99e9 else f"{ns / 1e9:.0f} s"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(names: list[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
