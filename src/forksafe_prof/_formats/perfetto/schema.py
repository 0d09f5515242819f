"""The part of Perfetto's protobuf schema that we use. _native/encode/proto.c repeats a few numbers."""

from typing import NamedTuple

from forksafe_prof._native.core import encode_field as field

VERSION = 1
PACKET = 1  # a trace is nothing but a run of these


class Packet:
    CHROME_EVENTS = 5
    CLOCK_SNAPSHOT = 6
    TIMESTAMP = 8
    SEQUENCE = 10
    EVENT = 11
    INTERNED = 12
    FLAGS = 13
    COMPRESSED = 50
    TRACK = 60


class TrackEvent:
    ANNOTATION = 4
    LEGACY = 6
    TYPE = 9
    TRACK = 11
    INTEGER = 30
    REAL = 44


class Type:
    LEGACY = 0
    BEGIN = 1
    END = 2
    INSTANT = 3
    COUNTER = 4


class Legacy:
    """An event in Chrome's terms."""

    PHASE = 2
    ID = 6
    BINDS_TO_ENCLOSING = 12
    SCOPE = 14


class Annotation:
    BOOL = 2
    UNSIGNED = 3
    INTEGER = 4
    REAL = 5
    JSON = 9
    ENTRY = 11
    ITEM = 12


class Descriptor:
    UUID = 1
    NAME = 2
    PROCESS = 3
    THREAD = 4
    PARENT = 5
    COUNTER = 8


class Task:
    """ProcessDescriptor and ThreadDescriptor."""

    PID = 1
    TID = 2
    THREAD_NAME = 5
    PROCESS_NAME = 6


class Metadata:
    ENTRY = 2  # in ChromeEventBundle
    NAME = 1
    INTEGER = 4
    JSON = 5


class Interned(NamedTuple):
    """A kind of text: its table in InternedData, and the fields that give one by number or in full."""

    table: int
    by_id: int
    in_full: int


CATEGORIES = Interned(1, 3, 22)
NAMES = Interned(2, 10, 23)
KEYS = Interned(3, 1, 10)
VALUES = Interned(29, 17, 6)
ENTRY_ID, ENTRY_TEXT = 1, 2

SCOPES = ("g", "p", "t")  # numbered from 1
ON_SEQUENCE = field(Packet.SEQUENCE, 1)


def metadata_packet(name: bytes, value: bytes) -> bytes:
    entry = field(Metadata.ENTRY, field(Metadata.NAME, name) + value)
    return field(PACKET, field(Packet.CHROME_EVENTS, entry))


# The only packets that are not compressed. The first tells our files from others', and ends in the version.
OPENING = metadata_packet(b"fsprof.format", field(Metadata.INTEGER, VERSION))
CLOSING = field(PACKET, ON_SEQUENCE)
