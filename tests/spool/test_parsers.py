"""Seeded property tests of the parsers that we wrote: fields, messages and the spool."""

import json
import os
import random
import shutil

import pytest

from forksafe_prof._base.errors import FormatError
from forksafe_prof._base.fields import pack_fields, unpack_fields
from forksafe_prof._control.daemon.service import Peer, Service
from forksafe_prof._export.export import finish
from forksafe_prof._spool import layout, messages
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.observed import Observed
from forksafe_prof._spool.segments import Segment
from tests.support import ROOT, Trace

SPOOL = ROOT / "tests/samples/spool-v1"
ROUNDS = int(os.environ.get("FSPROF_TEST_ROUNDS", "300"))


def any_text(dice):
    return "".join(
        chr(dice.choice([dice.randrange(128), dice.randrange(0x110000)])) for _ in range(dice.randrange(9))
    )


def mangle(dice, data):
    data = bytearray(data)
    for _ in range(dice.choice([1, 1, 3, 20])):
        place = dice.randrange(len(data))
        data[place] = dice.choice([0, 255, dice.randrange(256), data[place] ^ 1 << dice.randrange(8)])
    return bytes(data[: dice.randrange(len(data))] if dice.random() < 0.2 else data)


def test_any_fields_come_back_as_they_went_and_no_prefix_passes_for_them():
    dice = random.Random(1)
    for _ in range(ROUNDS):
        fields = {any_text(dice): any_text(dice) for _ in range(dice.randrange(5))}
        data = pack_fields(fields)
        assert unpack_fields(data + bytes(dice.randrange(8))) == fields
        with pytest.raises(FormatError):
            unpack_fields(data[: dice.randrange(len(data))])


def test_the_service_answers_after_any_mangled_message():
    dice, sent = random.Random(2), []
    service = Service(str(SPOOL.parent), lambda route, data: sent.append(data) or True, 0)
    worker = {"worker": "1-1", "ppid": "1", "lineage": "1:1 2:2", "namespace": "0", "round": "1", "role": "r"}
    valid = [messages.encode(kind, worker) for kind in ("hello", "report")]
    valid += [messages.encode("poll", {"capture": "spool-v1", "timeout_ns": "5"}), messages.encode("status")]
    for now_ns in range(10 * ROUNDS):
        peer = Peer(b"%d" % dice.randrange(3), os.geteuid(), os.getpid())
        service.handle(peer, mangle(dice, dice.choice(valid)), now_ns)
        service.advance(now_ns)
    assert {messages.decode(data)[0] for data in sent} >= {"refused", "welcome", "look", "reply"}
    service.handle(peer, messages.encode("status", {"request": "last"}), now_ns)
    assert messages.decode(sent[-1])[1]["request"] == "last"


def read_until_error(data):
    records = []
    try:
        records.extend(Segment(data).records())
    except FormatError as error:
        return records, str(error)
    return records, None


def test_a_segment_cut_at_any_byte_yields_every_whole_record_before_the_cut():
    data = min(SPOOL.glob("*.seg")).read_bytes()
    records, error = read_until_error(data)
    assert len(records) > 10 and error is None
    ends = [layout.SEGMENT.size]
    for *_, body in records:
        ends.append(ends[-1] + layout.RECORD.size + len(body))
    for cut in range(1, len(data)):
        kept, error = read_until_error(data[:cut])
        assert kept == records[: sum(end <= cut for end in ends[1:])]
        assert "cut short" in error


def test_a_mangled_spool_gives_valid_json_or_a_format_error(tmp_path):
    dice, damaged = random.Random(4), 0
    for number in range(ROUNDS):
        spool = shutil.copytree(SPOOL, tmp_path / "spools" / str(number))
        victim = dice.choice(sorted(spool.iterdir()))
        data = victim.read_bytes()
        used = len(data.rstrip(b"\0")) if victim.name != "control" else dice.choice([200, len(data)])
        victim.write_bytes(mangle(dice, data[:used]) + data[used:])
        try:
            finish(Capture(str(spool)), Observed.load(str(spool)), str(tmp_path / "t.json"))
        except FormatError:
            assert victim.name == "control"
            continue
        processes = Trace(tmp_path / "t.json").data["fsprof"]["processes"]
        damaged += any(
            word in json.dumps(processes) for word in ("damaged", "could not be read", "cut short")
        )
    assert damaged
