"""Values that are too large are refused, and numbers in quotes mean what they would without."""

import gzip
import json
import zlib

import pytest

from forksafe_prof import FsprofError
from forksafe_prof._formats.chrome import reader as chrome_reader
from forksafe_prof._formats.perfetto import reader as pftrace_reader
from forksafe_prof._formats.perfetto import schema
from forksafe_prof._formats.reading import open_trace
from forksafe_prof._formats.writing import open_writer
from forksafe_prof._native.core import encode_field as field
from tests.report.made_up import report_of
from tests.support import ROOT

SAMPLE = ROOT / "tests/samples/trace-v2.json.gz"


@pytest.mark.parametrize("name", ["t.json", "t.json.gz", "t.pftrace"])
def test_one_event_of_60_mb_is_refused_within_1_gb(lab, name):
    if name.endswith(".pftrace"):
        block = zlib.compress(field(schema.PACKET, field(schema.Packet.EVENT, field(4, b"") * 30_000_000)), 1)
        data = schema.OPENING + field(schema.PACKET, field(schema.Packet.COMPRESSED, block)) + schema.CLOSING
    else:
        data = b'[{"ph":"X","name":"a","ts":0,"dur":1,"args":{"a":[%s0]}}]' % (b'"ab",' * 12_000_000)
    (lab.folder / name).write_bytes(gzip.compress(data, 1) if name.endswith(".gz") else data)
    capped = ("sh", "-c", 'ulimit -v 1000000 && exec "$@"', "-", lab.python, "-m", "forksafe_prof")
    (line,) = lab.spawn(*capped, "report", name).finish(1).stderr.splitlines()
    assert line.startswith(f"fsprof: cannot read {name}: ") and line.endswith("over the limit of 16 MB")
    (lab.folder / name).unlink()


@pytest.mark.parametrize("name", ["t.json", "t.pftrace"])
def test_only_the_list_of_processes_may_be_larger(tmp_path, monkeypatch, name):
    for reader in (chrome_reader, pftrace_reader):
        monkeypatch.setattr(reader, "LARGEST_VALUE", 1_000_000)
        monkeypatch.setattr(reader, "LARGEST_SUMMARY", 4_000_000)

    def read(key, size):
        with open_writer(str(tmp_path / name), {"a": 1}, 0) as writer:
            writer.close({key: {"processes": "x" * size}})
        with open_trace(tmp_path / name) as trace:
            return list(trace.events()), len(trace.top[key]["processes"])

    assert read("fsprof", 3_000_000) == ([], 3_000_000)
    for key, size, limit in (("other", 3_000_000, "1 MB"), ("fsprof", 5_000_000, "4 MB")):
        with pytest.raises(FsprofError, match=f"over the limit of {limit}"):
            read(key, size)


def test_running_out_of_memory_is_one_line(lab):
    lab.at_start_up(
        "from forksafe_prof._report import report; report.make_report = lambda *a, **k: bytes(2**62)\n"
    )
    assert lab.fsprof("report", SAMPLE, code=1).stderr == "fsprof: out of memory (is `ulimit -v` set?)\n"


def test_an_export_that_runs_out_of_memory_keeps_the_recording_and_the_exit_status(lab):
    lab.at_start_up("import os; os.fsync = lambda fd: bytes(2**62)\n")
    said = lab.fsprof("run", "-o", "t.json", "--", lab.python, "-c", "raise SystemExit(7)", code=7).stderr
    assert "out of memory" in said and f"fsprof recover {lab.spools()[0]}" in said


def quoted(value):
    if isinstance(value, dict):
        return {key: quoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(quoted, value))
    return value if isinstance(value, str) else json.dumps(value)


def test_a_trace_with_every_value_in_quotes_gives_the_same_report_and_merge(lab):
    clean = json.loads(gzip.decompress(SAMPLE.read_bytes()))
    (process,) = clean["fsprof"]["processes"]
    clean["fsprof"]["hosts"][0]["reason"] = ""
    process |= {"cut_us": 5000.0, "cores": None, "dropped": 0}
    for number, mark in enumerate([False, True]):
        step = {"ph": "X", "cat": "user_annotation", "name": f"ProfilerStep#{number}", "tid": 1, "dur": 10}
        where = {"pid": process["pid"], "ts": process["start_us"] + 10 * number}
        clean["traceEvents"].append(step | where | {"args": {"fsprof.unfinished": mark}})
    found = []
    for data in (clean, quoted(clean)):
        (lab.folder / "t.json").write_text(json.dumps(data))
        lab.fsprof("merge", "t.json", "-o", "merged.json")
        merged = lab.trace("merged.json").data
        found.append((report_of(lab.folder / "t.json"), merged["fsprof"], merged["baseTimeNanoseconds"]))
    assert found[0] == found[1] and "missing-data" not in str(found[0])
