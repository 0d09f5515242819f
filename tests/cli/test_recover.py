"""Where `fsprof recover` writes by default, and what it clears away after a kill."""

import fcntl
import json
import os
import shutil
import signal

import pytest

from tests.programs import Puppet, capture
from tests.support import ROOT

SAMPLE = ROOT / "tests/samples/trace-v1.json"
# Stops a command inside its export: at its first call of this function with a temporary file in being.
INTERRUPT = """
import glob, os, sys
def interrupt(name, real):
    def call(*args, **more):
        if glob.glob("*/.fsprof-*"):
            if os.environ.get("THEN") != "wait":
                os.kill(os.getpid(), 9)
            print(flush=True), sys.stdin.readline()
        return real(*args, **more)
    setattr(os, name, call)
if name := os.environ.get("INTERRUPT_AT"):
    interrupt(name, getattr(os, name))
if name == "unlink":
    from forksafe_prof._formats import writing
    writing._SORT_BYTES = 100
"""
JOB = """
    import os, forksafe_prof as fp
    child = os.fork()
    fp.instant("kept")
    if child:
        os.wait()
"""


@pytest.fixture
def out(lab):
    lab.at_start_up(INTERRUPT)
    (lab.folder / "out").mkdir()
    return lab.folder / "out"


def killed(lab, *args, at="fsync"):
    lab.fsprof(*args, env={"INTERRUPT_AT": at}, code=None)
    assert list(lab.folder.glob("*/.fsprof-*"))


def killed_run(lab, *flags, at="fsync"):
    killed(lab, "run", *flags, "--", lab.python, lab.script(JOB), at=at)


def recover(lab, *args, env=None):
    return json.loads(lab.fsprof("recover", "--json", *args, env=env).stdout)


@pytest.mark.parametrize(
    ("name", "at"), [("t.json", "fsync"), ("t.json.gz", "replace"), ("t.pftrace", "unlink")]
)
def test_after_a_kill_the_trace_is_where_the_run_was_to_write_it_and_nothing_else_is(lab, out, name, at):
    shutil.copy(SAMPLE, out / name)  # an earlier run's
    killed_run(lab, "-o", f"out/{name}", at=at)
    assert recover(lab)["files"] == [str(out / name)] == list(map(str, out.iterdir()))
    assert (out / name).read_bytes() != SAMPLE.read_bytes()
    assert [path.name for path in lab.home.rglob("*")] == ["spools"]


def test_a_file_for_each_process_is_remembered_and_those_already_written_are_no_obstacle(lab, out):
    lab.at_start_up("if name: os.fsync = lambda fd: glob.glob('out/t_*') and os.kill(os.getpid(), 9)\n")
    killed_run(lab, "-o", "out/t.json", "--per-process")
    result = recover(lab)
    files = sorted(str(out / f"t_{process['pid']}.json") for process in result["processes"])
    assert sorted(result["files"]) == sorted(map(str, out.iterdir())) == files and len(files) == 2


def test_a_killed_trace_command_is_recovered_as_it_was_asked_for(lab):
    puppet, command = Puppet(lab), capture(lab, "--per-process")
    puppet("recording()")
    command.process.kill()
    command.finish(-signal.SIGKILL)
    assert recover(lab)["files"] == [str(lab.folder / f"out_{puppet.pid}.json")]


@pytest.mark.parametrize("flags", [[], ["--per-process"]])
def test_a_trace_that_was_put_there_since_is_not_lost(lab, out, flags):
    killed_run(lab, "-o", "out/t.json", *flags)
    pid = next(lab.spools()[0].glob("*.seg")).name.partition("-")[0]
    newer = shutil.copy2(SAMPLE, out / (f"t_{pid}.json" if flags else "t.json"))  # with its old date
    result = recover(lab)
    assert f"another trace has been written to {newer}" in result["notes"][-1]
    assert lab.trace(result["files"][0]).find(name="kept")
    assert list(out.iterdir()) == [newer] and newer.read_bytes() == SAMPLE.read_bytes()


def test_if_the_folder_has_gone_the_trace_has_a_new_name(lab, out):
    killed_run(lab, "-o", "out/t.json")
    shutil.rmtree(out)
    result = recover(lab)
    assert "does not exist" in result["notes"][-1]
    assert result["files"] == list(map(str, lab.folder.glob("fsprof-*.json")))


def test_the_path_in_a_spool_counts_in_any_fsprof_dir_of_ours_but_not_in_a_copy(lab, out):
    killed_run(lab, "-o", "out/t.json")
    elsewhere, (spool,) = {"FSPROF_DIR": lab.folder / "other"}, lab.spools()
    copy = shutil.copytree(spool, lab.folder / spool.name)
    assert recover(lab, copy, env=elsewhere)["files"] == list(map(str, lab.folder.glob("fsprof-*.json")))
    assert (
        recover(lab, spool, env=elsewhere)["files"] == [str(out / "t.json")] == list(map(str, out.iterdir()))
    )


def test_it_clears_up_after_itself_and_after_commands_that_have_no_spool(lab, out):
    killed_run(lab, "-o", "out/t.json")
    killed(lab, "recover", "-o", "out/second.json")
    killed(lab, "merge", SAMPLE, "-o", "out/merged.json")
    killed(lab, "report", SAMPLE, "--html", "out/t.html")
    assert len(list(out.iterdir())) == 3  # the killed `recover` had removed the run's
    recover(lab, "-o", "t.json")
    assert list(out.iterdir()) == []


def test_it_leaves_the_file_of_an_export_under_way(lab, out):
    waiting = {"INTERRUPT_AT": "fsync", "THEN": "wait"}
    command = lab.start_fsprof("merge", SAMPLE, "-o", "out/t.json", env=waiting)
    command.hear()
    assert "nothing to recover" in lab.fsprof("recover", code=1).stderr
    command.tell()
    command.finish()
    assert lab.trace("out/t.json").events


def test_it_reads_the_spool_under_the_lock_that_a_round_of_thinning_holds(lab, out):
    killed_run(lab, "-o", "out/t.json")
    running = lab.start_fsprof("recover", env={"INTERRUPT_AT": "fsync", "THEN": "wait"})
    running.hear()
    (spool,) = (lab.home / "spools").iterdir()
    descriptor = os.open(spool, os.O_RDONLY)
    with pytest.raises(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(descriptor)
    running.tell()
    running.finish()
