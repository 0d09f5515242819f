"""A cleaner deletes FSPROF_DIR, or files in it, during a capture. What follows is recorded all the same."""

import contextlib
import json
import os
import re
import shutil
import stat
import tempfile

import psutil
import pytest

from tests.control.dynolog.peers import unshared
from tests.programs import PUPPET, Puppet, capture, end_capture
from tests.support import ROOT, shipped, wait_for

# `rejoined(n)` returns once this process records in the capture's generation n.
REJOINED = """
def rejoined(generation):
    from forksafe_prof._worker import lifecycle
    def is_there():
        recording = lifecycle.current_worker().recording
        return recording and "gc" in recording.states and recording.capture.control.generation() == generation
    wait_for(is_there)
    lifecycle.look_for_captures()  # waits for the later collectors, which another thread may be starting
"""
NEW_INTERPRETER = "import forksafe_prof as fp; fp.instant('new interpreter')"


def delete_folder(home):
    """At once, or a stall could let a repair in between. A call under way may still add a file."""
    shutil.rmtree(home.rename(tempfile.mkdtemp(dir=home.parent)), ignore_errors=True)


def delete_files(home, pattern="**/*"):
    for path in [path for path in home.glob(pattern) if not path.is_dir()]:
        path.unlink(missing_ok=True)


def delete_segments(home):
    delete_files(home, "spools/*/*.seg")


def not_root():
    """A command prefix, under which file modes apply."""
    return unshared("--map-user=1000", "--map-group=1000") if os.geteuid() == 0 else ()


def delete_and_make_again(home):
    delete_folder(home)
    home.mkdir(0o700, exist_ok=True)


@contextlib.contextmanager
def held_still(running):
    """Stops a process and its descendants, so that a change of several steps is found whole."""
    first = psutil.Process(running.pid)
    processes = [first, *first.children(recursive=True)]
    for process in processes:
        process.suspend()
    wait_for(lambda: all(process.status() == psutil.STATUS_STOPPED for process in processes))
    yield
    for process in reversed(processes):
        process.resume()


class Job(Puppet):
    """A puppet under `fsprof run`."""

    def __init__(self, lab, *flags):
        self._lab = lab
        self.running = lab.start_fsprof(
            "run", "-o", "t.json", *flags, "--", lab.python, lab.script(REJOINED + PUPPET)
        )
        self.pid = int(self.running.hear())
        self("recording()")

    def await_first_samples(self):
        wait_for(lambda: list(self._lab.home.glob(f"spools/*/{self.pid}-*-3-0.seg")))

    def await_warning(self, text="Recording goes on"):
        wait_for(lambda: text in self.running.stderr)

    def finish(self):
        self.running.finish()
        return self._lab.trace("t.json")


def names(trace):
    return [
        event["name"] for event in trace.find(cat="user_annotation") + trace.find(cat="cpu_instant_event")
    ]


def host_reason(trace):
    return trace.data["fsprof"]["hosts"][0]["reason"]


@pytest.mark.parametrize("delete", [delete_folder, delete_files, delete_and_make_again])
def test_under_run_old_and_new_workers_go_on_and_the_user_is_told_at_once(lab, delete):
    job = Job(lab)
    job.await_first_samples()
    job("mark('before'), (held := fp.span('open all along')).__enter__() and 0")
    with held_still(job.running):
        delete(lab.home)
    job.await_warning()
    job("rejoined(1)")
    assert "may be missing" in job.problems()["spool"]
    job("mark('after'), os.waitpid(child('mark(\"forked\")'), 0), held.__exit__(None, None, None)")
    assert job(f"os.spawnl(os.P_WAIT, {lab.python!r}, {lab.python!r}, '-c', {NEW_INTERPRETER!r})") == 0
    assert {stat.S_IMODE(path.stat().st_mode) for path in (lab.home, *lab.spools())} == {0o700}
    trace = job.finish()
    assert names(trace) == ["open all along", "after", "forked", "new interpreter"]
    assert re.fullmatch(".* was recorded in the first .* is missing: .* deleted", host_reason(trace))
    assert re.search("it is missing for .* from .*: files in FSPROF_DIR", trace.processes[job.pid]["reason"])
    assert {process["outcome"] for process in trace.processes.values()} == {"traced"}
    assert lab.spools() == [] and not list(lab.home.glob("*.capture"))


def test_exact_calls_are_whole_again_after_each_deletion(lab):
    job = Job(lab, "--python", "calls", "--min-call", "0")
    for generation in (1, 2):
        delete_folder(lab.home)
        job(f"rejoined({generation})")
    job("mark('after', 3)")
    trace = job.finish()
    assert len(trace.find(cat="python_function", name="mark")) == 1 and names(trace) == ["after"] * 3
    assert "could not be read" not in trace.processes[job.pid]["reason"]
    assert "Data is missing" in lab.fsprof("report", "t.json").stdout


def test_what_the_cleaner_left_is_kept_and_a_worker_that_it_erased_is_named(lab):
    job = Job(lab)
    job("mark('before')")
    erased = job("child('mark(\"erased\"), signal.pause()')")
    wait_for(lambda: list(lab.home.glob(f"spools/*/{erased}-*.res")))  # the owner has seen it
    job(f"os.kill({erased}, signal.SIGKILL), os.waitpid({erased}, 0)")
    with held_still(job.running):
        delete_files(lab.home, f"spools/*/{erased}-*")
    job("rejoined(1), mark('after')")
    trace = job.finish()
    assert names(trace) == ["before", "after"] and host_reason(trace).startswith("part of what was recorded")
    assert trace.processes[erased]["reason"] == "its files in FSPROF_DIR were deleted"
    first, second = trace.find(cat="fsprof", pid=job.pid)
    assert trace.processes[job.pid]["start_us"] == pytest.approx(first["ts"]) and first["ts"] < second["ts"]


def test_a_deleted_announcement_costs_nothing(lab):
    job = Job(lab)
    job("mark('before')")
    delete_files(lab.home, "*.capture")
    wait_for(lambda: list(lab.home.glob("*.capture")))
    job(f"os.spawnl(os.P_WAIT, {lab.python!r}, {lab.python!r}, '-c', {NEW_INTERPRETER!r})")
    trace = job.finish()
    assert names(trace) == ["before", "new interpreter"] and host_reason(trace) == ""


def test_a_folder_that_comes_back_unsafe_is_not_used_until_it_is_safe(lab):
    job = Job(lab)
    unsafe = lab.home.with_name("unsafe")
    unsafe.mkdir()
    unsafe.chmod(0o777)
    with held_still(job.running):
        delete_folder(lab.home)
        unsafe.rename(lab.home)
    job.await_warning("can be written by other users")
    assert job("fp.status()['state']") == "armed" and "nothing is recorded" in job.problems()["spool"]
    assert os.listdir(lab.home) == []
    lab.home.chmod(0o700)
    job("rejoined(1), mark('after')")
    assert names(job.finish()) == ["after"]


def test_under_fsprof_trace_the_capture_outlives_its_folder_and_its_daemon(lab):
    daemon, puppet = lab.start_daemon(), Puppet(lab)
    lab.env |= shipped("round")  # the daemon leaves with its folder
    command = capture(lab)
    puppet("recording(), mark('lost')")
    wait_for(lambda: list(lab.home.glob("spools/*/*.res")))  # the command has its first answers
    delete_folder(lab.home)
    wait_for(lambda: "Recording goes on" in command.stderr)
    puppet(f"exec({REJOINED!r}), rejoined(1), mark('kept')")
    daemon.finish()
    assert names(end_capture(lab, command)) == ["kept"]
    puppet.finish()


def test_a_capture_by_steps_counts_them_again(lab):
    puppet = Puppet(lab)
    lab.env |= shipped("round")
    command = lab.start_fsprof("trace", "--steps", "3", "--timeout", "10m", "-o", "t.json")
    puppet("recording(), fp.step(), fp.step()")
    wait_for(lambda: list(lab.home.glob("spools/*/*.res")))
    delete_folder(lab.home)
    puppet(f"exec({REJOINED!r}), rejoined(1), [fp.step() for _ in range(4)]")
    command.finish()
    assert len(lab.trace("t.json").steps()) == 3


@pytest.mark.parametrize("delete", [delete_folder, delete_segments])
def test_a_trace_block_is_repaired_while_its_only_thread_is_blocked(lab, delete):
    program = lab.start(
        f"""
        import glob, json, os, subprocess, sys, forksafe_prof as fp
        with fp.trace("t.json") as block:
            wait_for(lambda: glob.glob(os.environ["FSPROF_DIR"] + "/spools/*/*-3-0.seg"))
            tell()
            hear()
            subprocess.run([sys.executable, "-c", {NEW_INTERPRETER!r}], check=True)
            fp.instant("after")
        tell(json.dumps([block.error, os.listdir(os.environ["FSPROF_DIR"] + "/spools")]))
        """
    )
    program.hear()
    with held_still(program):
        delete(lab.home)
    wait_for(lambda: list(lab.home.glob(f"spools/*/{program.pid}-*-0-0-1.seg")))
    program.tell()
    assert json.loads(program.hear()) == [None, []] and program.finish().stderr == ""
    trace = lab.trace("t.json")
    assert names(trace) == ["new interpreter", "after"] and "is missing" in host_reason(trace)


def test_a_trace_block_that_calls_chroot_makes_nothing_under_the_new_root(lab):
    program = """
        import os, forksafe_prof as fp
        from forksafe_prof._worker import lifecycle
        with fp.trace("t.json"):
            outside = os.open("/", os.O_RDONLY)
            os.chroot("jail")
            (keeper,) = lifecycle.current_worker().keepers
            tell(keeper.check(), fp.status()["state"])
            os.fchdir(outside)
            os.chroot(".")
    """
    (lab.folder / "jail").mkdir()
    done = lab.spawn(*unshared("--mount"), lab.python, lab.script(program)).finish()
    assert done.stdout == "True recording\n" and os.listdir(lab.folder / "jail") == []


def test_a_block_that_loses_its_access_to_the_spool_does_not_call_it_deleted(lab):
    program = """
        import os, forksafe_prof as fp
        from forksafe_prof._worker import lifecycle
        home = os.environ["FSPROF_DIR"]
        with fp.trace("t.json") as block:
            (keeper,) = lifecycle.current_worker().keepers
            os.chmod(home, 0)  # as after setuid
            tell(keeper.check(), fp.status()["state"])
        os.chmod(home, 0o700)
        tell(block.error)
    """
    said = lab.spawn(*not_root(), lab.python, lab.script(program)).finish().stdout
    assert re.fullmatch("True recording\nno trace was written: .*Permission denied.*\n", said)


def test_a_block_that_ends_before_the_repair_says_why_it_has_no_trace_and_nothing_comes_back(lab):
    program = """
        import os, forksafe_prof as fp
        from forksafe_prof._spool import keeper
        keeper._SETTLE_NS = 1 << 60
        with fp.trace("t.json") as block:
            (late,) = fp._worker.lifecycle.current_worker().keepers
            os.rename(os.environ["FSPROF_DIR"], os.environ["FSPROF_DIR"] + ".gone")
        keeper._SETTLE_NS = 0
        tell(late.check(), block.error)
    """
    said = lab.start(program).finish().stdout
    assert re.fullmatch("False no trace was written: the spool .* was deleted during the capture\n", said)
    assert not lab.home.exists()


def test_files_that_go_after_the_owner_has_died_are_missed_by_recover(lab):
    job = Job(lab, "--python", "off")
    job("mark('some', 1000)")
    spool = lab.folder / "copy"
    shutil.copytree(lab.spools()[0], spool)
    job.finish()
    delete_files(spool, "*-0-0.seg")
    assert "1 of the spool's files were deleted" in lab.fsprof("recover", spool, "-o", "r.json").stdout
    assert lab.trace("r.json").spans()[-1]["args"] == {"number": 999}


def test_recover_leaves_a_read_only_spool_where_it_is(lab):
    spool = shutil.copytree(ROOT / "tests/samples/spool-v2", lab.folder / "kept")
    files = sorted(spool.iterdir())
    for path in (*files, spool):
        path.chmod(0o500)
    lab.spawn(*not_root(), lab.python, "-m", "forksafe_prof", "recover", spool, "-o", "r.json").finish()
    assert lab.trace("r.json").processes and sorted(spool.iterdir()) == files


def test_the_user_cannot_truncate_the_files_that_workers_have_mapped(lab):
    program = """
        import glob, os, subprocess, sys, forksafe_prof as fp
        fp.instant("before")
        # By then the command has opened the index, which allows writes for a moment.
        wait_for(lambda: glob.glob(os.environ["FSPROF_DIR"] + "/spools/*/*.res"))
        for pattern in ("spools/*/control", "spools/*/*-0-0.seg", "flight/index", "flight/*.ring"):
            (path,) = glob.glob(os.environ["FSPROF_DIR"] + "/" + pattern)
            try:
                os.truncate(path, 0)
            except PermissionError:
                pass
        fp.instant("after")
        subprocess.run([sys.executable, "-c", sys.argv[1]], check=True)
    """
    run = (lab.python, "-m", "forksafe_prof", "run", "--flight", "30s", "-o", "t.json")
    lab.spawn(*not_root(), *run, lab.python, lab.script(program), NEW_INTERPRETER).finish()
    assert names(lab.trace("t.json")) == ["before", "after", "new interpreter"]
