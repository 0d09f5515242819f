"""Makes events of steps. A step lasts until the next step record, so a kept one needs that record too."""

from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.segments import Record
from forksafe_prof._thinning.details.records import HEADER_SIZE, padded
from forksafe_prof._thinning.details.rules import Event

_RECORD_SIZE = HEADER_SIZE + len(padded(bytes(bodies.STEP.size)))


class Steps:
    def __init__(self, records: list[Record]) -> None:
        self._records = records
        self.events: list[Event] = []
        self._read: list[tuple[int, int, int, int]] = []  # place, time, number, flags

    def on_step(self, place: int, time_ns: int, body: bytes) -> None:
        number, flags = bodies.STEP.unpack_from(body)
        if self._read:
            first, start_ns, its_number, its_flags = self._read[-1]
            # After a gap in the records, the end of the step before is not known, and the export omits it.
            if not its_flags and not flags & layout.BEGAN_EARLIER and number == its_number + 1:
                size = (
                    _RECORD_SIZE if self.events and self.events[-1][4] + 1 == its_number else 2 * _RECORD_SIZE
                )
                self.events.append((max(time_ns - start_ns, 0), start_ns, size, first, its_number))
        self._read.append((place, time_ns, number, flags))

    def complete(self, keep: bytearray) -> list[Record]:
        """`keep` has the chosen steps. This adds their ends, and returns the step that is under way."""
        ends_a_step = (
            True  # the first may end one of an earlier round, or the one that the recording began in
        )
        for place, time_ns, number, flags in self._read[:-1]:
            is_shown = bool(keep[place] or flags & layout.BEGAN_EARLIER)
            if ends_a_step and not is_shown:
                body = padded(bodies.STEP.pack(number, flags | layout.STEP_LEFT_OUT))
                self._records[place] = layout.STEP, self._records[place][1], time_ns, body
            keep[place], ends_a_step = is_shown or ends_a_step, is_shown
        return [self._records[self._read[-1][0]]] if self._read else []
