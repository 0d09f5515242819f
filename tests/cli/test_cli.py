"""The commands, as a user meets them."""

import json
import os
import pty
import signal
import subprocess

import pytest

from tests.programs import Puppet, capture, end_capture
from tests.support import wait_for
from tests.windows import SAMPLE, await_records, run_out


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["trace", "-d", "2 weeks"], "'2 weeks'"),
        (["trace", "-d", "0"], "'0'"),
        (["trace", "--rate", "fast"], "'fast'"),
        (["trace", "--max-size", "1KB"], "'1KB'"),
        (["trace", "--python", "all"], "'all'"),
        (["trace", "--pid", "x"], "not a valid integer"),
        (["trace", "--frobnicate"], "--frobnicate"),
        (["trace", "-o", "missing/t.json"], "missing does not exist"),
        (["trace", "-o", "/proc/t.json"], "/proc is not writable"),
        (["trace", "-o", "."], "not a regular file"),
        (["run", "-o", "t.html", "--", "touch", "ran"], "'t.html'"),
        (["run", "--idle", "-o", "t.json", "--", "touch", "ran"], "--idle"),
        (["run", "--idle", "--gpu", "--", "touch", "ran"], "--idle"),
        (["run", "--idle", "--no-gpu", "--", "touch", "ran"], "--idle"),
        (["run", "--idle", "--no-ops", "--", "touch", "ran"], "--idle"),
        (["run", "--idle", "-o", "", "--", "touch", "ran"], "--idle"),
        (["recover", "nothing"], "'nothing' is not a spool"),
    ],
)
def test_bad_usage_is_refused_before_anything_happens(lab, args, named):
    assert named in lab.fsprof(*args, code=2).stderr
    assert not lab.home.exists() and list(lab.folder.iterdir()) == []


def test_a_timed_capture_ends_by_itself_with_a_table_and_the_default_name(lab):
    puppet = Puppet(lab)
    puppet(r"fp.set_role('[bold]\x1b[2J')")
    command = lab.start_fsprof("trace", "-d", "10m")
    length_us = run_out(await_records(lab.home, [puppet.pid], SAMPLE))
    heading, row, wrote, *_ = command.finish().stdout.splitlines()
    (path,) = lab.folder.glob("fsprof-????????-??????.json")
    assert heading.split()[:3] == ["PID", "ROLE", "OUTCOME"]
    cells = row.partition(";")[0].split()  # it may go on to say that the worker joined late
    assert cells == [str(puppet.pid), r"[bold]\x1b[2J", "traced", "waiting", "in", "hear"]
    assert str(path) in wrote
    assert lab.trace(path).data["fsprof"]["duration_us"] == length_us


def test_a_terminal_shows_progress_and_ctrl_c_keeps_what_was_recorded(lab):
    puppet = Puppet(lab)
    screen, terminal = pty.openpty()
    argv = ["setsid", "-wc", lab.python, "-m", "forksafe_prof", "trace", "-d", "10m", "-o", "t.json"]
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    with subprocess.Popen(argv, env=lab.environment({"TERM": "xterm"}), cwd=lab.folder, **streams) as command:
        try:
            shown = b""
            while b"of 600.0 s" not in shown:
                shown += os.read(screen, 4096)
            puppet("recording(), mark('kept')")
            os.write(screen, b"\x03")
            while b"Wrote" not in shown:
                shown += os.read(screen, 4096)
            assert command.wait() == 0
        finally:
            command.kill()
            os.close(screen), os.close(terminal)
    assert len(lab.trace("t.json").spans(name="kept")) == 1


def test_filters_select_by_family_job_and_role(lab):
    trainer, other = Puppet(lab, {"FSPROF_JOB": "a"}), Puppet(lab, {"FSPROF_JOB": "b"})
    loader = trainer("child('fp.set_role(\"loader 0\"), tell(0), signal.pause()')")
    loader = max(loader, int(trainer.running.hear()))

    def traced(*flags):
        command = capture(lab, *flags)
        wait_for(lab.spools)  # it hears from every worker before it looks for a signal
        return set(end_capture(lab, command).processes)

    assert traced("--pid", trainer.pid) == {trainer.pid, loader}
    assert traced("--job", "b") == {other.pid}
    assert traced("--role", "load*", "--job", "a") == {loader}
    workers = lab.ps()
    assert {pid: w["job"] for pid, w in workers.items()} == {trainer.pid: "a", loader: "a", other.pid: "b"}
    assert [workers[loader][key] for key in ("ppid", "role", "state")] == [trainer.pid, "loader 0", "armed"]


def test_when_nothing_matches_it_says_why(lab):
    unarmed = lab.start("tell(); hear()")
    unarmed.hear()
    elsewhere = Puppet(lab, {"FSPROF_DIR": lab.folder / "other"})
    said = lab.fsprof("trace", "--pid", unarmed.pid, "--pid", elsewhere.pid, code=1).stderr
    assert "no armed process found" in said and "import forksafe_prof.auto" in said
    assert f"{unarmed.pid}  {lab.python}" in said.partition("are not armed")[2]
    assert f"{elsewhere.pid}  FSPROF_DIR={lab.folder}/other" in said

    puppet = Puppet(lab, {"FSPROF_JOB": "real"})
    puppet("connected()")
    said = lab.fsprof("trace", "--job", "typo", code=1).stderr
    assert "matches --job typo" in said and f"{puppet.pid}  job real" in said
    assert not list(lab.folder.glob("*.json")) and lab.spools() == []


def test_spans_past_max_size_are_dropped_and_counted_and_the_capture_goes_on(lab):
    puppet = Puppet(lab)
    command = capture(lab, "--max-size", "100KB")
    puppet("recording(), mark('s', 10_000)")
    assert puppet("fp.status()['state']") == "recording"
    trace = end_capture(lab, command)
    process = trace.processes[puppet.pid]
    left_out = sum(event["args"]["count"] for event in trace.find(name="left out: s"))
    assert len(trace.spans()) + left_out > 300 and "--max-size" in process["reason"]
    assert 10_000 <= len(trace.spans()) + left_out + process["dropped"] < 10_100  # with collections


def test_a_spool_outlives_a_trace_that_cannot_be_written(lab):
    puppet = Puppet(lab)
    (lab.folder / "gone").mkdir()
    command = capture(lab, output="gone/t.json")
    puppet("recording(), mark('kept')")
    (lab.folder / "gone").rmdir()
    command.process.terminate()
    assert f"fsprof recover {lab.spools()[0]}" in command.finish(1).stderr
    assert "never exported" in lab.fsprof("doctor").stdout
    lab.fsprof("recover", "-o", "t.json")
    assert len(lab.trace("t.json").spans(name="kept")) == 1
    assert "nothing to recover" in lab.fsprof("recover", code=1).stderr


def test_recover_leaves_a_running_capture_alone(lab):
    puppet = Puppet(lab)
    command = capture(lab)
    assert "still running" in lab.fsprof("recover", puppet("recording()"), code=1).stderr
    assert end_capture(lab, command).processes[puppet.pid]["outcome"] == "traced"


def test_run_passes_on_stdio_and_the_exit_status(lab):
    program = lab.script("import sys; print(hear(), sys.argv[1:]); sys.exit(7)")
    command = lab.start_fsprof("run", "-o", "t.json", lab.python, program, "-o", "a b")
    command.tell("typed")
    assert command.finish(7).stdout == "typed ['-o', 'a b']\n"


def test_run_passes_on_a_signal_and_ends_as_the_command_did(lab):
    program = lab.script("import forksafe_prof\nwith forksafe_prof.span('cut'): tell(); hear()")
    command = lab.start_fsprof("run", "-o", "t.json", "--", lab.python, program)
    command.hear()
    command.process.terminate()
    assert command.process.wait() == -signal.SIGTERM
    assert lab.trace("t.json").spans(name="cut")[0]["args"] == {"fsprof.unfinished": True}


@pytest.mark.parametrize("flags", [[], ["--idle"]])
def test_run_leaves_signal_masks_and_dispositions_as_they_were(lab, flags):
    probe = ("grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status")
    assert lab.fsprof("run", *flags, "--", *probe).stdout == lab.spawn(*probe).finish().stdout


@pytest.mark.parametrize("given", [None, "C"])
def test_run_leaves_the_locale_as_it_was(lab, given):
    env = {"LANG": None, "LC_ALL": None, "LC_CTYPE": given}
    assert lab.fsprof("run", "--", "sh", "-c", "printf %s $LC_CTYPE", env=env).stdout == (given or "")


def test_run_ends_with_its_command_and_descendants_run_on(lab):
    program = lab.script("""
        import os, forksafe_prof as fp
        if os.fork() == 0:
            wait_for(lambda: os.path.exists("t.json") and fp.status()["state"] == "armed")
            tell("still here")
    """)
    assert lab.fsprof("run", "-o", "t.json", "--", lab.python, program).stdout == "still here\n"


def test_run_says_when_it_cannot_run_or_record_the_command(lab):
    assert "cannot run 'no-such'" in lab.fsprof("run", "--", "no-such", code=127).stderr
    assert "no process was recorded" in lab.fsprof("run", "--", lab.python, "-S", "-c", "").stderr
    assert lab.spools() == []


def test_doctor_passes_on_a_healthy_installation(lab):
    report = json.loads(lab.fsprof("doctor", "--json").stdout)
    passed = {check["name"] for check in report["checks"] if check["status"] == "ok"}
    assert report["ok"] and passed >= {"pth", "directory", "daemon", "fork"}


def make_bad_home(lab, kind):
    home = lab.home / ("x" * 100) if kind == "too long for a socket" else lab.home
    if kind == "is not a folder":
        home.touch()
    elif kind != "belongs to uid":
        home.mkdir(parents=True)
        home.chmod({"is read-only": 0o500, "written by other users": 0o777}.get(kind, 0o700))
    elif os.geteuid():
        return "/usr"
    else:
        home.mkdir()
        os.chown(home, 12345, 12345)
    return home


@pytest.mark.parametrize(
    "kind",
    ["belongs to uid", "is read-only", "too long for a socket", "written by other users", "is not a folder"],
)
def test_a_bad_fsprof_dir_gets_a_message_and_the_program_runs_on(lab, kind):
    env = {"FSPROF_DIR": make_bad_home(lab, kind)}
    puppet = Puppet(lab, env)
    assert kind in puppet.problems()["directory"]
    assert puppet("os.waitpid(child('mark(1)'), 0)[1]") == 0
    puppet.finish()
    assert kind in lab.fsprof("trace", code=1, env=env).stderr
    assert kind in lab.fsprof("doctor", code=1, env=env).stdout
    done = lab.start(
        "import forksafe_prof\nwith forksafe_prof.trace('t.json'): tell('ran')", env=env
    ).finish()
    assert done.stdout == "ran\n"
    # Only the daemon needs a socket.
    assert (lab.folder / "t.json").exists() if "socket" in kind else kind in done.stderr
