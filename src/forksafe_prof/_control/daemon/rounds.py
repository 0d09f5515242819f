"""A round: one request pushed to every worker, and the answers or the reasons for silence."""

from dataclasses import dataclass, field

from forksafe_prof._base.fields import Fields
from forksafe_prof._control.daemon.registry import Member
from forksafe_prof._spool.descendants import why_silent
from forksafe_prof._spool.selection import Selection


@dataclass
class Round:
    requester: bytes
    request: str  # echoed in the reply
    deadline_ns: int
    selection: Selection | None  # of the capture that it is about, if any
    # When next to check whether the workers that have not answered are dead. Each answer puts this off,
    # because the check would delay the handling of other answers.
    check_ns: int = 0
    waiting: dict[bytes, Member] = field(default_factory=dict)
    results: list[Fields] = field(default_factory=list)

    def answered(self, member: Member, answer: Fields) -> None:
        if self.waiting.pop(member.route, None):
            self.results.append(member.fields | answer | {"pid": str(member.pid)})

    def give_up(self, member: Member, outcome: str, reason: str = "") -> None:
        """Stops waiting for a worker, and makes up its report from the last one that it sent."""
        self.waiting.pop(member.route, None)
        state = "exited" if outcome == "exited" else "unresponsive"
        reason = reason or why_silent(member.pid)
        own_outcome = outcome if self._selects(member.fields) else ""
        self.results.append(
            member.fields | {"pid": str(member.pid), "state": state, "outcome": own_outcome, "reason": reason}
        )

    def _selects(self, fields: Fields) -> bool:
        return self.selection is not None and self.selection.includes_report(fields)
