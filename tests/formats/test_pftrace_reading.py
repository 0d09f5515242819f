"""A stored .pftrace opens whole, a bad one is refused with its cause, and size costs no memory."""

import gzip
import random
import tracemalloc
import zlib

import pytest

from forksafe_prof import FsprofError
from forksafe_prof._formats import reading, writing
from forksafe_prof._formats.perfetto import reader as pftrace_reader
from forksafe_prof._formats.perfetto import writer as pftrace
from forksafe_prof._formats.perfetto.schema import CLOSING, OPENING, field
from forksafe_prof._formats.reading import open_trace
from forksafe_prof._formats.sink import Track
from forksafe_prof._formats.writing import open_writer
from forksafe_prof._native import core
from tests.support import ROOT

DATA = (ROOT / "tests/samples/trace-v1.pftrace").read_bytes()


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "t").write_bytes(data)
        with open_trace(tmp_path / "t") as trace:
            return list(trace.events()), trace.top

    return read


def holding(packets):
    return OPENING + field(1, field(50, zlib.compress(packets))) + CLOSING


def test_the_stored_sample_holds_all_that_the_stored_json_does(read, monkeypatch):
    expected, expected_top = read((ROOT / "tests/samples/trace-v1.json").read_bytes())
    events, top = read(DATA)
    assert len(events) == len(expected) and all(event in events for event in expected)
    assert top["baseTimeNanoseconds"] == expected_top["baseTimeNanoseconds"]
    assert top["fsprof"]["processes"] == expected_top["fsprof"]["processes"]
    assert read(gzip.compress(DATA)) == (events, top)
    for size in (32, 33, len(DATA) - 1, len(DATA) - 3):
        monkeypatch.setattr(reading, "_BLOCK", size)
        assert read(DATA) == (events, top)


BAD = [
    (field(1, field(10, 1) + field(8, 5) + field(11, field(23, b"x"))) * 3, "another tool's Perfetto trace"),
    (field(1, field(11, field(23, b"x" * 118))), "another tool's Perfetto trace"),  # begins with "\n{"
    (OPENING[:-1] + b"\2" + DATA[len(OPENING) :], r"newer forksafe-prof \(.pftrace format 2"),
    (DATA + DATA, "more follows the end"),
    (DATA[:500] + bytes(8) + DATA[508:], "damaged in the block at byte 23"),
    (DATA[:-4] + bytes(4), f"damaged at byte {len(DATA) - 4}"),
    (OPENING + b"\n\xff\xff\xff\xff\x0f", "damaged at byte 23"),
    (holding(field(1, field(8, 1) + field(11, field(11, 99)))), "damaged in the block"),
]


@pytest.mark.parametrize(("data", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_a_bad_file_is_refused_with_the_cause(read, data, cause):
    with pytest.raises(FsprofError, match=cause):
        read(data)


def test_a_file_cut_at_any_byte_is_called_cut_off(read):
    for size in (*range(2, 60), *range(60, len(DATA), 97), *range(len(DATA) - 9, len(DATA))):
        with pytest.raises(FsprofError, match="cut off"):
            read(DATA[:size])


def test_a_block_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(pftrace_reader, "LARGEST_VALUE", 1_000_000)
    with pytest.raises(FsprofError, match="over the limit of 1 MB"):
        read(holding(bytes(2_000_000)))


def test_damage_under_a_good_checksum_never_crashes(read):
    chance, refused = random.Random(1), 0
    packets = zlib.decompress(core.decode_fields(core.decode_fields(DATA)[1][1])[0][1])
    for _ in range(300):
        damaged = bytearray(packets)
        damaged[chance.randrange(len(damaged))] = chance.choice([0, 1, 0x7F, 0x80, 0xFF])
        try:
            read(holding(damaged))
        except FsprofError:
            refused += 1
    assert 50 < refused < 300


@pytest.mark.parametrize("value", [0, 127, 128, 2**63 - 1, -1, -(2**63), 0.5, b"", b"x" * 300])
def test_a_field_decodes_to_its_value_and_a_cut_one_is_refused(value):
    data = field(300, value)
    assert core.decode_fields(data * 2) == [(300, value)] * 2
    for size in range(1, len(data)):
        with pytest.raises(ValueError, match="damaged"):
            core.decode_fields(data[:size])


def test_memory_does_not_grow_with_the_events_even_if_every_text_is_new(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_SORT_BYTES", 500_000)
    monkeypatch.setattr(writing, "_SORT_CHUNK_BYTES", 5000)
    monkeypatch.setattr(pftrace, "_BLOCK_BYTES", 20_000)
    monkeypatch.setattr(pftrace, "_TABLE_BYTES", 100_000)
    monkeypatch.setattr(pftrace_reader, "_REMEMBERED_BYTES", 100_000)
    path, count = str(tmp_path / "t.pftrace"), 10_000
    tracemalloc.start()
    try:
        with open_writer(path, {}, 0) as writer:
            for number in reversed(range(count)):
                writer.slice(Track(1, 1), "c", f"{number:500}", number, number + 1, {"a": f"{number:500}"})
            writer.close({})
        with open_trace(path) as trace:
            numbers = ((int(event["name"]), int(event["args"]["a"])) for event in trace.events())
            assert all(found == (number, number) for number, found in zip(range(count), numbers, strict=True))
        assert tracemalloc.get_traced_memory()[1] < count * 1000 / 4
    finally:
        tracemalloc.stop()
