"""How much of a capture's past is kept, and how that is shared out."""

from collections.abc import Iterable
from typing import NamedTuple

from forksafe_prof._base.units import SECOND_NS
from forksafe_prof._spool.capture import Capture

STATE_BYTES = 48
SAMPLE_BYTES = 80  # as a busy worker writes it: a state and a tick


class Allowances(NamedTuple):
    """For the whole job. They bound the trace, and so the time that the export and the report take."""

    room_bytes: int  # what the spool may grow to
    states: int  # coarse samples
    totals: int  # rows of them
    untouched_detail_bytes: int  # older details are left alone until there are this many, if samples are too
    detail_bytes: int  # and from then on held to this
    ended_workers: int  # past this many, they are folded
    whole_ns: int = 60 * SECOND_NS  # the latest part, which is not thinned while there is room for it


def allowances_of(capture: Capture) -> Allowances:
    room = capture.budget_bytes()
    # The default size gives the figures in the middle. A larger one gives more in proportion.
    states = min(room // 16, max(3_000_000, room // 333)) // STATE_BYTES
    totals = min(room // 16, max(10_000_000, room // 100)) // STATE_BYTES
    details = min(room // 20, max(10_000_000, room // 100))
    workers = min(room // 200_000, max(500, room // 2_000_000))
    return Allowances(room, states, totals, room // 20, details, workers)


def fair_share(wants: Iterable[int], whole: int) -> int:
    """The most that any gets, if those that want less get what they want."""
    ordered = sorted(wants)
    for index, wanted in enumerate(ordered):
        if wanted > (share := whole // (len(ordered) - index)):
            return share
        whole -= wanted
    return whole + max(ordered, default=0)
