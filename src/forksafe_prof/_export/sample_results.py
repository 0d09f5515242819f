"""What a process's samples leave out, in words."""

from collections.abc import Iterator

from forksafe_prof._base.units import MS_NS, SECOND_NS, format_duration
from forksafe_prof._spool import layout
from forksafe_prof._spool.sample_records import SampleDecoder

_LATE_LOOK_NS = 50 * MS_NS
_NOTABLE_NS = 250 * MS_NS
_SLOWED_BY = {
    layout.SLOWED_BY_LOAD: "the machine was short of cores",
    layout.SLOWED_BY_COST: "its threads took too long to sample",
    layout.SLOWED_BY_BUDGET: "the recording was near its size limit; raise --max-size",
}
_LACKS = {
    layout.LACKS_WAITS: "/proc did not tell what some of its waits were for",
    layout.LACKS_QUEUE_TIMES: "/proc did not tell its waits for a core, which count as running",
    layout.LACKS_NATIVE_THREADS: "/proc did not list its native threads",
    layout.LACKS_SOME_THREADS: "it had too many threads to sample them all",
    layout.LACKS_FAIR_LOOKS: (
        "lines that make system calls may have too much of its running time: "
        "at times, few of its samples were known to be on time"
    ),
}


def sampled_until(decoder: SampleDecoder, end_ns: int) -> int:
    """An idle process is seldom looked at. Its last state holds to `end_ns` if no look was due by then."""
    return end_ns if decoder.due_ns and end_ns <= decoder.due_ns + _LATE_LOOK_NS else 0


def sample_shortfalls(decoder: SampleDecoder, first_ns: int, end_ns: int, rate_hz: float) -> Iterator[str]:
    """Call it once the decoder has finished."""
    if decoder.fault and not decoder.due_ns:
        yield f"no samples: {decoder.fault}"
        return
    latest_ns = max(decoder.latest_ns, first_ns)
    if end_ns > (decoder.due_ns or latest_ns + 2 * SECOND_NS / rate_hz) + _NOTABLE_NS:
        is_version_1 = decoder.latest_ns and not decoder.due_ns
        other_cause = "held the GIL in C" if is_version_1 else "got no core"
        yield (
            f"no samples in its last {format_duration(end_ns - latest_ns)}: "
            f"it was stopped, {other_cause}, could start no thread, or had started another program"
        )
    if decoder.gaps_ns > _NOTABLE_NS:
        yield f"no samples for {format_duration(decoder.gaps_ns)}: it was stopped, or got no core"
    for cause, words in _SLOWED_BY.items():
        if decoder.slowed_ns[cause] > max(_NOTABLE_NS, (end_ns - first_ns) // 10):
            yield (
                f"for {format_duration(decoder.slowed_ns[cause])} it was sampled less often, down to once in "
                f"{format_duration(decoder.longest_period_ns)}: {words}"
            )
    if decoder.torn_ns > max(decoder.running_ns // 50, 50 * MS_NS):
        yield (
            f"{decoder.torn_ns / decoder.running_ns:.0%} of its running time has unsure outer frames: "
            "its stacks changed while they were read"
        )
    if decoder.fault:
        yield f"no stacks: {decoder.fault}"
    yield from (words for lack, words in _LACKS.items() if decoder.lacks & lack)
