"""Seeded property tests of the config text, the datagrams and `dyno`'s calls."""

import json
import random
import re

import pytest

from forksafe_prof._base.errors import FormatError, UsageError
from forksafe_prof._control.dynolog.protocol import config, datagrams, dyno_calls, translation
from tests.control.dynolog.peers import gputrace, poll
from tests.spool.test_parsers import ROUNDS, any_text, mangle

# What may be written, and what it means.
LINES = [
    ("ACTIVITIES_LOG_FILE", "/tmp/ü b.json", "ACTIVITIES_LOG_FILE", "/tmp/ü b.json"),
    ("ACTIVITIES_DURATION_MSECS", "250", "ACTIVITIES_DURATION_MSECS", 250),
    ("ACTIVITIES_DURATION_SECS", "03", "ACTIVITIES_DURATION_MSECS", 3000),
    ("ACTIVITIES_ITERATIONS", "2147483647", "ACTIVITIES_ITERATIONS", 2**31 - 1),
    ("PROFILE_START_TIME", "0", "PROFILE_START_TIME", 0),
    ("ACTIVITY_TYPES", "CPU_OP, kernel,", "ACTIVITY_TYPES", {"cpu_op", "kernel"}),
    ("PROFILE_WITH_STACK", "No", "PROFILE_WITH_STACK", False),
    ("PYTHON_STACK_TRACE", "T", "PROFILE_WITH_STACK", True),
    ("CLIENT_INTERFACE_ENABLE_OP_INPUTS_COLLECTION", "1", "PROFILE_REPORT_INPUT_SHAPES", True),
    ("CUSTOM_CONFIG", "", "CUSTOM_CONFIG", ""),
]
BAD_LINES = [
    *(f"ACTIVITIES_DURATION_MSECS={value}" for value in ("", "0", "-1", "1.5", "1_0", "٣", "2147483648")),
    *(f"PROFILE_START_TIME={value}" for value in (1_700_000_000, 2**62)),
    *("ACTIVITY_TYPES=cpu", "ACTIVITY_TYPES=,", "PROFILE_WITH_STACK=on", "words", "A=b=c", "=1"),
    *('ACTIVITIES_LOG_FILE="a.json"', "ACTIVITIES_LOG_FILE=a\0.json", "CUSTOM_CONFIG=\x1b[2J"),
    *("ACTIVITIES_ENABLED=false", "PROFILE_START_ITERATION=5"),
]


def untidy(dice, pairs):
    def blank():
        return dice.choice(["", " ", "\t ", "\xa0"])

    def comment():
        return dice.choice(["", "#", "# a=b=c " + re.sub("[\r\n\0]", "", any_text(dice))])

    lines = []
    for key, value, *_ in pairs:
        lines += [blank() + comment() for _ in range(dice.randrange(3))]
        lines.append(f"{blank()}{key}{blank()}={blank()}{value}{blank()}{comment()}")
    return lines


def test_an_untidy_file_reads_as_a_clean_one(tmp_path):
    dice, path = random.Random(1), tmp_path / "k.conf"
    for _ in range(ROUNDS):
        chosen = dice.choices(LINES, k=dice.randrange(8))
        text = dice.choice(["\n", "\r\n", "\r"]).join(untidy(dice, chosen))
        path.write_bytes(text.encode(dice.choice(["utf-8", "utf-8-sig"]), "replace"))
        assert config.read(str(path)) == config.Config({name: value for _, _, name, value in chosen})


def test_a_utf_16_file_is_refused_with_the_cure(tmp_path):
    (tmp_path / "k.conf").write_text("PROFILE_WITH_STACK=true\n", "utf-16")
    with pytest.raises(UsageError, match=r"k\.conf: .* UTF-16 .* save it as UTF-8"):
        config.read(str(tmp_path / "k.conf"))


def test_a_bad_line_anywhere_refuses_all_and_is_named():
    dice = random.Random(2)
    for bad in BAD_LINES * (ROUNDS // 30):
        lines = untidy(dice, dice.choices(LINES[:3], k=4))
        lines.insert(place := dice.randrange(len(lines) + 1), bad)
        with pytest.raises(UsageError, match=f"^line {place + 1}: "):
            config.parse("\r\n".join(lines))
    with pytest.raises(UsageError, match="longer than 64 KiB"):
        config.read("/dev/zero")


def test_mangled_text_is_refused_or_gives_kineto_only_lines_that_it_reads_the_same():
    dice, passed = random.Random(3), 0
    valid = "\n".join(f"{key}={value}" for key, value, *_ in LINES).encode() + b"text\nREQUEST_TRACE_ID=12"
    for _ in range(10 * ROUNDS):
        try:
            parsed = config.parse(mangle(dice, valid).decode("utf-8", "surrogateescape"))
        except UsageError:
            continue
        forwarded = translation.for_kineto(parsed)
        again = config.parse("\n".join(map("=".join, forwarded.items())))
        assert again == config.Config({key: parsed.values[key] for key in forwarded})
        passed += 1
    assert passed > ROUNDS // 10


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("activities_iterations=3", "is not used (the closest is ACTIVITIES_ITERATIONS)"),
        ("ACTIVITIES_ITERATIONS=3", "without PROFILE_START_ITERATION the trace is by duration"),
        (
            "ACTIVITIES_WARMUP_PERIOD_SECS=3\nPROFILE_WITH_MODULES=false",
            "SECS has no effect on armed processes",
        ),
        ("ACTIVITY_TYPES=cpu_op,user_annotation", "armed processes also record cpu_instant_event"),
        ("ENABLE_IPC_FABRIC=y", "it belongs in the file that KINETO_CONFIG names"),
    ],
)
def test_a_key_that_is_not_honoured_is_reported(text, note):
    (found,) = translation.notes(config.parse(text))
    assert found.endswith(note)


def test_polls_come_back_as_they_went_and_mangled_ones_are_refused_or_whole():
    dice = random.Random(4)
    for _ in range(10 * ROUNDS):
        pids = tuple(dice.randrange(2**31) for _ in range(dice.randint(1, 11)))
        sent = datagrams.Poll(dice.randrange(4), dice.randrange(2**63), pids)
        data = poll(pids, sent.job, sent.mask)
        assert datagrams.pack_poll(sent) == data and datagrams.unpack_request(data) == sent
        with pytest.raises(FormatError):
            datagrams.unpack_request(data[: dice.randrange(len(data))])
        try:
            assert 0 < len(datagrams.unpack_request(mangle(dice, data)).pids) <= len(pids)
        except FormatError:
            pass


def test_a_mangled_call_gets_json_or_no_reply_and_only_well_typed_ones_get_through():
    dice, seen = random.Random(5), []
    valid = gputrace("t.json", pids=[1, 2])[4:]
    odd = [None, True, 1.5, "1", [], [None], [[1]], {}, -1, 10**30]
    for _ in range(10 * ROUNDS):
        retyped = json.loads(valid) | {dice.choice(list(json.loads(valid))): dice.choice(odd)}
        data = dice.choice([mangle(dice, valid), json.dumps(retyped).encode()])
        reply = dyno_calls.answer(data, lambda call: seen.append(call) or dyno_calls.TraceReply())
        assert reply is None or {"status", "processesMatched"} & json.loads(reply).keys()
    assert seen and all(type(call.config) is str and call.limit >= 0 for call in seen)
    assert {type(number) for call in seen for number in (call.job, call.limit, *call.pids)} == {int}
