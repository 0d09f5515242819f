"""No command loses a file by writing over it: neither an unrelated one, nor a good trace for an empty one."""

import gzip
import json
import shutil
import signal

import pytest

from tests.programs import Puppet, capture
from tests.support import ROOT

SETTINGS = '{"schemaVersion": 2, "learning_rate": 0.1}'
SAMPLE = ROOT / "tests/samples/trace-v1.json"
NO_PYTHON = ("--", "true")


@pytest.mark.parametrize(
    "args",
    [
        ["run", "-o", "config.json", "--", "touch", "ran"],
        ["run", "-o", "config.json.gz", "--", "touch", "ran"],
        ["trace", "-o", "config.json"],
        ["trace", "--via", "false {host}", "--hosts", "other,config", "-o", "{host}.json"],
        ["snapshot", "-o", "config.json"],
        ["recover", "-o", "config.json"],
        ["merge", SAMPLE, "-o", "config.json"],
        ["report", SAMPLE, "--html", "config.json"],
        ["report", SAMPLE, "--speedscope", "config.json.gz"],
        ["report", SAMPLE, "--collapsed", "config.json"],
    ],
    ids=lambda args: " ".join(str(word) for word in args if word != SAMPLE),
)
def test_a_file_of_another_kind_is_refused_before_anything_happens(lab, args):
    files = {"config.json": SETTINGS.encode(), "config.json.gz": gzip.compress(SETTINGS.encode())}
    for name, data in files.items():
        (lab.folder / name).write_bytes(data)
    assert "it exists and is not a " in lab.fsprof(*args, code=2).stderr
    assert {path.name: path.read_bytes() for path in lab.folder.iterdir()} == files


def test_report_replaces_what_the_same_option_wrote(lab):
    (lab.folder / "t.txt").touch()
    for _ in range(2):
        lab.fsprof("report", SAMPLE, "--html", "t.html", "--speedscope", "s.json.gz", "--collapsed", "t.txt")
    assert (
        "not a file that --collapsed wrote"
        in lab.fsprof("report", SAMPLE, "--collapsed", "t.html", code=2).stderr
    )


def test_a_program_is_refused_with_no_import_and_gzip_is_checked_at_the_export(lab):
    (lab.folder / "config.json").write_text(SETTINGS)
    (lab.folder / "data.json.gz").write_bytes(data := gzip.compress(SETTINGS.encode()))
    done = lab.start("""
        import sys, forksafe_prof as fp
        fp.trace("new.json")
        sys.modules.pop("zlib", None)
        before = set(sys.modules)
        try:
            fp.trace("config.json")
        except ValueError as error:
            tell(error)
        packed = fp.trace("data.json.gz")
        assert set(sys.modules) == before
        with packed, fp.span("kept"):
            pass
    """).finish()
    assert "is not a trace" in done.stdout and "is not a trace" in done.stderr
    assert (lab.folder / "data.json.gz").read_bytes() == data
    lab.fsprof("recover", "-o", "t.json")
    assert lab.trace("t.json").spans(name="kept")


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ([], "out.json"),
        (["--per-process"], "out_{pid}.json"),
        (["--per-process"], "out_others/out_{child}.json"),
    ],
)
def test_a_file_that_the_job_writes_meanwhile_is_kept_and_so_is_the_recording(lab, flags, name):
    program = lab.script(f"""
        import os, forksafe_prof as fp
        pid, child = os.getpid(), os.fork()
        fp.instant("kept")
        if child:
            os.wait()
            os.makedirs("out_others")
            with open(f{name!r}, "w") as file:
                file.write({SETTINGS!r})
            tell(file.name)
            raise SystemExit(7)
    """)
    rank = {"RANK": 0, "WORLD_SIZE": 1}
    done = lab.fsprof("run", "-o", "out.json", *flags, "--", lab.python, program, code=7, env=rank)
    theirs = lab.folder / done.stdout.strip()
    assert f"cannot write {theirs}: it exists and is not a trace" in done.stderr
    assert f"fsprof recover {lab.spools()[0]}" in done.stderr
    result = json.loads(lab.fsprof("recover", "--json").stdout)
    assert "is not a trace" in result["notes"][-1] and theirs.read_text() == SETTINGS
    assert sum(len(lab.trace(file).find(name="kept")) for file in result["files"]) == 2


def test_a_file_that_appears_during_the_export_itself_is_kept(lab):
    lab.at_start_up(f"import os; os.fsync = lambda fd: open('t.json', 'w').write({SETTINGS!r})\n")
    assert "is not a trace" in lab.fsprof("merge", SAMPLE, "-o", "t.json", code=1).stderr
    assert {path.name: path.read_text() for path in lab.folder.iterdir()} == {"t.json": SETTINGS}


def test_a_run_that_records_nothing_leaves_a_good_trace(lab):
    good = shutil.copy(SAMPLE, lab.folder / "t.json")
    said = lab.fsprof("run", "-o", "t.json", *NO_PYTHON).stderr
    assert f"nothing was recorded, so {good} is left as it was" in said
    assert "Next:" not in said and "Wrote" not in said
    result = json.loads(lab.fsprof("run", "-o", "t.json", "--json", *NO_PYTHON).stderr)
    assert (result["files"], result["top_finding"]) == ([], None) and "left as it was" in result["notes"][-1]
    assert good.read_bytes() == SAMPLE.read_bytes() and lab.spools() == []


def test_a_trace_with_no_events_is_not_offered_for_a_report_or_merged_over_a_good_one(lab):
    good = shutil.copy(SAMPLE, lab.folder / "t.json")
    said = lab.fsprof("run", "-o", "empty.json", *NO_PYTHON).stderr
    assert "Nothing was recorded" in said and "Next:" not in said
    assert "Next:" not in lab.fsprof("merge", "empty.json", "-o", "new.json").stdout
    assert "left as it was" in lab.fsprof("merge", "empty.json", "-o", "t.json", code=1).stderr
    assert good.read_bytes() == SAMPLE.read_bytes()


def test_a_capture_of_a_busy_process_leaves_a_good_trace_and_says_why(lab):
    good, puppet = shutil.copy(SAMPLE, lab.folder / "t.json"), Puppet(lab)
    first = capture(lab)
    puppet("recording()")
    said = lab.fsprof("trace", "-o", "t.json", code=1).stdout
    assert said.splitlines()[1].split()[:3:2] == [str(puppet.pid), "busy"]
    assert "left as it was" in said and "Next:" not in said
    error, (process,) = puppet("(t := fp.trace('t.json')).__enter__().__exit__() or (t.error, t.processes)")
    assert error == f"nothing was recorded, so {good} is left as it was: {process['reason']}"
    assert process["outcome"] == "busy" and good.read_bytes() == SAMPLE.read_bytes()
    first.process.send_signal(signal.SIGINT)
    first.finish()
