"""The body of a LEFT_OUT record: what thinning has taken from one writer's events, over all rounds."""

from dataclasses import dataclass, field
from struct import Struct

from forksafe_prof._base.errors import FormatError
from forksafe_prof._spool import bodies

Name = tuple[str, str]  # the category and the name, as in the trace

OTHER = "(other)"  # stands for the names of a category that have no entry
STEPS = ("user_annotation", "ProfilerStep")

_HEAD = Struct("<QQI")  # since, until, entries
_ENTRY = Struct("<QQQI")  # events, their length, shorter than, level; then the category and the name
_LEAST_ENTRIES = 4
_HIGHEST_LEVEL = 4096
_LARGEST = 2**64 - 1  # only damaged times add up to more


@dataclass(slots=True)
class Entry:
    events: int = 0
    total_ns: int = 0
    shorter_than_ns: int = 0  # every event of this name that is at least so long is still there
    level: int = 0  # how hard the next round is to thin this name

    def add(self, other: "Entry") -> None:
        self.events += other.events
        self.total_ns += other.total_ns
        self.shorter_than_ns = max(self.shorter_than_ns, other.shorter_than_ns)


@dataclass
class LeftOut:
    since_ns: int = _LARGEST
    until_ns: int = 0
    entries: dict[Name, Entry] = field(default_factory=dict)

    def cover(self, since_ns: int, until_ns: int) -> None:
        self.since_ns, self.until_ns = min(self.since_ns, since_ns), max(self.until_ns, until_ns)

    def bound_of_others_ns(self, category: str) -> int:
        """The `shorter_than_ns` of a name that has no entry."""
        other = self.entries.get((category, OTHER))
        return other.shorter_than_ns if other else 0

    def entry(self, name: Name) -> Entry:
        """Makes it if need be. The name may have lost events before, which were counted among the others."""
        if name not in self.entries:
            self.entries[name] = Entry(shorter_than_ns=self.bound_of_others_ns(name[0]))
        return self.entries[name]

    def count(
        self, name: Name, events: int, total_ns: int, longest_ns: int, since_ns: int, until_ns: int
    ) -> None:
        self.entry(name).add(Entry(events, total_ns, longest_ns + 1))
        self.cover(since_ns, until_ns)

    def fold(self, most_entries: int, room: int = _LARGEST) -> None:
        """Keeps the entries that matter most, by events and by time. The rest are added to their `OTHER`."""
        entries = self.entries
        events = sum(entry.events for entry in entries.values()) or 1
        total_ns = sum(entry.total_ns for entry in entries.values()) or 1
        named = [name for name in entries if name[1] != OTHER and name != STEPS]
        named.sort(
            key=lambda name: (-entries[name].events / events - entries[name].total_ns / total_ns, name)
        )
        for index, name in enumerate(named):
            room -= _ENTRY.size + sum(bodies.U32.size + len(text) for text in name)
            if index >= most_entries or (room < 0 and index >= _LEAST_ENTRIES):
                self.entry((name[0], OTHER)).add(entries.pop(name))

    def pack(self) -> bytes:
        parts = [_HEAD.pack(self.since_ns, self.until_ns, len(self.entries))]
        for name, entry in self.entries.items():
            lengths_ns = min(entry.total_ns, _LARGEST), min(entry.shorter_than_ns, _LARGEST)
            parts.append(_ENTRY.pack(entry.events, *lengths_ns, entry.level))
            for text in name:
                data = text.encode("utf-8", "replace")
                parts += bodies.U32.pack(len(data)), data
        return b"".join(parts)


def unpack(body: bytes) -> LeftOut:
    """Damage raises struct.error or FormatError."""
    since_ns, until_ns, count = _HEAD.unpack_from(body)
    found, offset = LeftOut(since_ns, until_ns), _HEAD.size
    for _ in range(count):
        entry = Entry(*_ENTRY.unpack_from(body, offset))
        if entry.level > _HIGHEST_LEVEL:
            raise FormatError(f"{entry.level} is no level of thinning")
        category, offset = bodies.text_at(body, offset + _ENTRY.size)
        name, offset = bodies.text_at(body, offset)
        found.entries.setdefault((category, name), Entry(level=entry.level)).add(entry)
    return found
