"""A capture of other hosts loses no file here, and leaves none behind."""

import shutil
import signal

from tests.support import ROOT

SAMPLE = ROOT / "tests/samples/trace-v1.json"


def test_a_host_that_recorded_nothing_does_not_replace_a_good_trace(lab, hosts):
    busy, free = hosts.start("busy"), hosts.start("a")
    lab.start_fsprof("trace", "-d", "1h", "-o", "first.json", env=hosts.env("busy"))
    assert busy.hear() == "recording"
    good = shutil.copy(SAMPLE, lab.folder / "busy.json")
    said = lab.fsprof("trace", *hosts.flags("busy"), "-o", "busy.json", code=1).stdout
    assert "busy" in said.splitlines()[1].split()[2:] and "left as it was" in said and "Next:" not in said
    command = lab.start_fsprof("trace", *hosts.flags("a,busy"), "-d", "1h", "-o", "{host}.json")
    assert free.hear() == "recording"
    command.process.send_signal(signal.SIGINT)
    assert "Next: fsprof report a.json," in command.finish(3).stdout
    assert good.read_bytes() == SAMPLE.read_bytes()


def test_a_file_for_a_process_does_not_replace_one_that_is_no_trace(lab, hosts):
    (theirs := lab.folder / f"t_a_{hosts.start('a').pid}.json").write_text("{}")
    done = lab.fsprof("trace", *hosts.flags("a"), "--steps", "1", "--per-process", "-o", "t.json", code=1)
    assert "is not a trace" in done.stderr and theirs.read_text() == "{}" and hosts.spools("a")


def test_recover_removes_the_scratch_folder_of_a_killed_command(lab, hosts):
    job = hosts.start("a")
    command = lab.start_fsprof("trace", *hosts.flags("a"), "-d", "1h")
    assert job.hear() == "recording"
    command.process.kill()
    command.finish(-signal.SIGKILL)
    assert list(lab.folder.glob(".fsprof-*"))
    lab.fsprof("recover", code=1)
    assert not list(lab.folder.glob(".fsprof-*"))
