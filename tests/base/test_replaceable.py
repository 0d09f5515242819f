"""Which files a trace may replace."""

import gzip
import json
import os

import pytest

from forksafe_prof._base.errors import UsageError
from forksafe_prof._base.output import check_output
from tests.support import ROOT

KINETO = {
    "schemaVersion": 1,
    "deviceProperties": [{"name": 'a "}" \\'}] * 8,
    "distributedInfo": {"pg_config": [{"ranks": list(range(20_000))}]},
    "traceEvents": [],
}
TRACES = {path.name: path.read_bytes() for path in sorted((ROOT / "tests/samples").glob("trace-*"))} | {
    "empty": b"",
    "Kineto's, of many ranks": json.dumps(KINETO, indent=2).encode(),
    "Kineto's, gzipped": gzip.compress(json.dumps(KINETO).encode()),
    "cut off": b'\n{\n  "schemaVersion": 1,\n  "traceEvents": [\n {"ph',
    "UTF-16": json.dumps(KINETO).encode("utf-16"),
}
OTHERS = {
    "settings": b'{"learning_rate": 0.1}',
    "a manifest": b'{"schemaVersion": 2, "layers": []}',
    "a list": b"[1, 2]",
    "a space": b" ",
    "a trace inside": b'{"runs": [{"traceEvents": []}], "score": 1}',
    "a trace in a text": json.dumps({"example": '{"traceEvents": []}'}).encode(),
    "a setting of that name": b'{"traceEvents": true}',
    "source": b'write({"traceEvents": []})',
    "gzip": gzip.compress(b'{"rows": []}'),
    "damaged gzip": b"\x1f\x8b" + bytes(50),
    "another tool's protobuf": b"\n\x05\x08\x01\x10\x02\x18",
}


@pytest.mark.parametrize("kind", TRACES)
def test_a_trace_or_an_empty_file_may_be_replaced(tmp_path, kind):
    (path := tmp_path / "t.json").write_bytes(TRACES[kind])
    assert check_output(str(path)) == str(path)


@pytest.mark.parametrize("name", ["t.json", "t.json.gz", "t.pftrace"])
@pytest.mark.parametrize("kind", OTHERS)
def test_any_other_file_is_refused(tmp_path, kind, name):
    (tmp_path / name).write_bytes(OTHERS[kind])
    with pytest.raises(UsageError, match=f"{name}': it exists and is not a trace"):
        check_output(str(tmp_path / name))


def test_the_file_is_found_through_a_link_and_through_placeholders(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    (tmp_path / "config.json").write_bytes(OTHERS["settings"])
    (tmp_path / f"{os.uname().nodename}-3.json").symlink_to("config.json")
    with pytest.raises(UsageError, match="is not a trace"):
        check_output(f"{tmp_path}/{{host}}-{{rank}}.json")


def test_the_check_makes_no_file_that_a_kill_could_leave(tmp_path):
    os.utime(tmp_path, ns=(0, 0))
    check_output(str(tmp_path / "t.json"))
    assert tmp_path.stat().st_mtime_ns == 0
