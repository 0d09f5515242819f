"""`trace` and `ps` across simulated hosts."""

import contextlib
import json
import os
import pty
import shlex
import signal
import subprocess

import pytest

from tests.programs import capture, end_capture
from tests.support import shipped, wait_for
from tests.windows import await_records, run_out

# A stall can use up a timed window, but a capture by steps waits for its workers.
ONE_STEP = ("--steps", "1")
# It stands at a step number until its last collector has started, and then steps on.
AT_STEP = """
    import sys, time, forksafe_prof.auto, forksafe_prof as fp
    for _ in range(int(sys.argv[1])):
        fp.step()
    tell()
    wait_for(lambda: "gpu" in fp.status()["collectors"])
    while True:
        fp.step()
        time.sleep(0.005)
"""
# Passes on what the agent says, up to the first line that holds a word. Then it runs a statement.
MEDDLER = """
import os, select, sys
for line in sys.stdin.buffer:
    if sys.argv[1].encode() in line:
        exec(sys.argv[2])
    sys.stdout.buffer.write(line)
    sys.stdout.flush()
"""


def meddle(lab, hosts, host, word, statement):
    meddler = shlex.join([lab.python, "-c", MEDDLER, word, statement])
    hosts.before_agent(
        host, f'mkfifo "$root/$host.pipe"; {meddler} <"$root/$host.pipe" &\nexec >"$root/$host.pipe"'
    )


def outcomes(data):
    return {entry["host"]: entry["outcome"] for entry in data["hosts"]}


def test_hosts_start_together_and_keep_nothing_afterwards(lab, hosts):
    role = "a'; touch pwned; $(touch pwned) \"é"
    jobs = {host: hosts.start(host, role) for host in ("n1", "n2")}
    hosts.start("n3", "another")
    hosts.before_agent("n1", r"printf 'Last login: never\r\n\377\0 {\"kind\": 1} no newline'")
    meddle(lab, hosts, "n2", "", r"line = line.replace(b'\n', b'\r\n')")
    command = capture(lab, *hosts.flags("n[1-3]"), "--role", role, output="t.json.gz")
    run_out(*(await_records(hosts.home(host), [job.pid]) for host, job in jobs.items()))
    done = command.finish()
    trace = lab.trace("t.json.gz")
    assert outcomes(trace.data["fsprof"]) == {"n1": "traced", "n2": "traced", "n3": "skipped"}
    assert {process["host"]: pid for pid, process in trace.processes.items()} == {
        h: j.pid for h, j in jobs.items()
    }
    assert all(trace.spans(pid=job.pid, args={"by": role}) for job in jobs.values())
    assert "n3 skipped: no armed process matches --role" in done.stderr and "role another" in done.stderr
    assert "Traced 2 of 3 hosts" in done.stdout and not (lab.folder / "pwned").exists()
    assert not hosts.spools("n1") and not hosts.spools("n2") and not list(lab.folder.glob(".fsprof-*"))
    # On a busy machine a host may miss the moment, but it must then say so.
    prompt = [entry for entry in trace.data["fsprof"]["hosts"][:2] if "late" not in entry["reason"]]
    ends_us = [
        p["end_us"] for p in trace.processes.values() if p["host"] in {entry["host"] for entry in prompt}
    ]
    slack_us = 20_000 + 4 * sum(entry["clock_uncertainty_us"] for entry in prompt)
    assert max(ends_us, default=0) - min(ends_us, default=0) <= slack_us


def test_hosts_in_trouble_are_named_and_the_others_are_traced(lab, hosts):
    for host in ("good", "cut", "garbled", "other"):
        hosts.start(host)
    hosts.before_agent("down", "echo 'No route to host' >&2; exit 255")
    hosts.before_agent("bare", "set -- no-such-fsprof")
    hosts.before_agent("deaf", "exec </dev/null")
    meddle(lab, hosts, "other", '"hello"', 'line = line.replace(b\'"version": "\', b\'"version": "9\')')
    meddle(lab, hosts, "garbled", '"piece"', "line = line.replace(b'H4sI', b'H4sJ')")
    meddle(lab, hosts, "cut", '"piece"', "sys.exit()")
    data = hosts.json("trace", "down,good,bare,deaf,other,garbled,cut", *ONE_STEP, "-o", "t.json", code=3)
    reasons = {entry["host"]: entry["reason"] for entry in data["hosts"] if entry["outcome"] == "failed"}
    assert reasons.pop("down") == "sh ended with status 255: No route to host"
    assert reasons.pop("bare").endswith("name it with --remote-fsprof")
    assert "must pass on stdin" in reasons.pop("deaf")
    assert reasons.pop("other").startswith("it has forksafe-prof 9")
    assert reasons["garbled"].startswith("its trace was damaged on the way")
    for host, reason in reasons.items():
        assert reason.endswith(f"fsprof recover {hosts.spools(host)[0]}")
    trace = lab.trace("t.json")
    assert outcomes(trace.data["fsprof"]) == outcomes(data) and set(reasons) == {"garbled", "cut"}
    assert [process["host"] for process in trace.processes.values()] == ["good"] and trace.spans(name="work")


@pytest.mark.parametrize(
    ("word", "statement"),
    [
        ('"piece"', "while True: os.write(1, line)"),
        ('"exported"', 'line = line.replace(b\'"sizes": [\', b\'"sizes": [0], "was": [\')'),
    ],
)
def test_a_host_cannot_send_more_than_it_announced(lab, hosts, word, statement):
    hosts.start("a")
    meddle(lab, hosts, "a", word, statement)
    # The limit keeps a failure of this test from filling the disk.
    argv = ["prlimit", "--fsize=50000000", lab.python, "-m", "forksafe_prof", "trace", *hosts.flags("a")]
    stderr = lab.spawn(*argv, *ONE_STEP, "-o", "t.json").finish(1).stderr
    assert "a failed: its trace was damaged on the way" in stderr and hosts.spools("a")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_launcher_that_is_still_connecting(lab, hosts, number):
    hosts.before_agent("stuck", "echo $$ >pid.tmp; mv pid.tmp pid; exec sleep 60")
    command = lab.start_fsprof("ps", *hosts.flags("stuck"), env=shipped("launcher"))
    wait_for((lab.folder / "pid").exists)
    command.process.send_signal(number)
    command.finish(None)
    with pytest.raises(ProcessLookupError):
        os.kill(int((lab.folder / "pid").read_text()), signal.SIGKILL)


def test_an_agent_thins_its_capture_and_the_command_says_so_at_once(lab, hosts):
    flood = """
    import forksafe_prof.auto, forksafe_prof as fp
    from forksafe_prof._worker import lifecycle
    tell()
    capture = wait_for(lambda: lifecycle.current_worker().recording).capture
    wait_for(lambda: lifecycle.core.now_ns() > capture.start_ns)
    while True:
        with fp.span("short"): _time.sleep(0)
    """
    hosts.start("a", code=flood)
    command = capture(lab, *hosts.flags("a"), "--max-size", "200KB", output="t.json")
    wait_for(lambda: "fsprof: a: the shortest of the older spans" in command.stderr, 100)
    assert end_capture(lab, command, output="t.json").find(name="left out: short")


def test_ctrl_c_stops_every_host_and_keeps_what_they_recorded(lab, hosts):
    jobs = [hosts.start(host) for host in "ab"]
    command = lab.start_fsprof("trace", *hosts.flags("a,b"), "-d", "1h", "-o", "t.json")
    assert [job.hear() for job in jobs] == ["recording"] * 2
    os.killpg(command.pid, signal.SIGINT)  # as a terminal does
    assert "ended early by a signal" in command.finish().stdout
    assert [job.hear() for job in jobs] == ["armed"] * 2
    assert lab.trace("t.json").roles() == ["on a", "on b"]


def test_a_host_that_is_given_up_on_keeps_a_spool_that_can_be_merged_later(lab, hosts):
    hosts.start("quick"), hosts.start("slow")
    meddle(lab, hosts, "slow", '"exported"', "open('stuck', 'w'); select.select([1], [], []); sys.exit()")
    meddle(lab, hosts, "quick", '"end"', "os.write(1, line); line = b''; open('sent', 'w')")
    command = lab.start_fsprof("trace", *hosts.flags("quick,slow"), *ONE_STEP, "-o", "t.json")
    wait_for(lambda: (lab.folder / "stuck").exists() and (lab.folder / "sent").exists())
    command.process.send_signal(signal.SIGINT), command.process.send_signal(signal.SIGTERM)
    assert "slow unresponsive: a second signal ended the wait" in command.finish(3).stderr
    assert lab.trace("t.json").roles() == ["on quick"] and not hosts.spools("quick")
    lab.fsprof("recover", "-o", "late.json", env=hosts.env("slow"))
    lab.fsprof("merge", "t.json", "late.json", "-o", "all.json")
    assert lab.trace("all.json").roles() == ["on quick", "on slow"]


def test_recovering_from_an_agent_that_was_killed_while_sending_leaves_no_copy(lab, hosts):
    hosts.start("a")
    lab.at_start_up(
        "import os; from forksafe_prof._control.cluster import agent_channel\n"
        "agent_channel.AgentChannel.send_file = lambda *args: os.kill(os.getpid(), 9)"
    )
    lab.fsprof("trace", *hosts.flags("a"), *ONE_STEP, "-o", "t.json", code=1)
    home = hosts.spools("a")[0].parent.parent
    assert list(home.glob("outgoing-*/*"))
    lab.fsprof("recover", "-o", "t.json", env=hosts.env("a"))
    assert lab.trace("t.json").roles() == ["on a"] and not list(home.glob("outgoing-*"))


def test_a_killed_command_stops_its_hosts_and_loses_nothing(lab, hosts):
    job = hosts.start("a")
    command = lab.start_fsprof("trace", *hosts.flags("a"), "-d", "1h")
    assert job.hear() == "recording"
    command.process.kill()
    assert job.hear() == "armed"
    wait_for(lambda: lab.fsprof("recover", "-o", "t.json", env=hosts.env("a"), code=None).returncode == 0)
    assert lab.trace("t.json").roles() == ["on a"]


def test_hosts_keep_their_spools_if_the_trace_cannot_be_written(lab, hosts):
    job = hosts.start("a")
    command = lab.start_fsprof("trace", *hosts.flags("a"), "-d", "1h", "-o", "t.json")
    assert job.hear() == "recording"
    (lab.folder / "t.json").mkdir()
    command.process.send_signal(signal.SIGINT)
    assert "Each host keeps its recording" in command.finish(1).stderr and hosts.spools("a")


@pytest.mark.parametrize(("ahead", "agree"), [(2, True), (5000, False)])
def test_steps_begin_at_one_number_unless_the_hosts_count_differently(lab, hosts, ahead, agree):
    hosts.start("a", "10", AT_STEP), hosts.start("b", str(10 + ahead), AT_STEP)
    hosts.before_agent("b", "sleep 0.3")
    data = hosts.json("trace", "a,b", "--steps", "3", "-o", "t.json")
    trace = lab.trace("t.json")
    one, other = ([step["name"] for step in trace.steps(pid=pid)] for pid in trace.processes)
    assert len(one) == len(other) == 3
    assert (one == other, "far apart" not in str(data["notes"])) == (agree, agree)


def test_a_file_for_each_process_or_each_host(lab, hosts):
    ranks = [hosts.start(h, f"rank {r}", env={"RANK": r, "WORLD_SIZE": 2}) for r, h in enumerate("ab")]
    helper = hosts.start("a", "helper")
    data = hosts.json("trace", "a,b", *ONE_STEP, "--per-process", "-o", "t.json")
    names = [f"t_a_{ranks[0].pid}.json", f"t_b_{ranks[1].pid}.json", f"t_others/t_a_{helper.pid}.json"]
    assert data["files"] == [str(lab.folder / name) for name in names]
    assert sorted(process["file"] for process in data["processes"]) == data["files"]
    traces = [lab.trace(name).data for name in names]
    assert [trace.get("distributedInfo", {}).get("rank") for trace in traces] == [0, 1, None]
    assert len({trace["baseTimeNanoseconds"] for trace in traces}) == 1
    hosts.json("trace", "a,b", *ONE_STEP, "-o", "{host}.json")
    assert [lab.trace(f"{host}.json").roles() for host in "ab"] == [["helper", "rank 0"], ["rank 1"]]


def test_ps_lists_each_hosts_workers_and_shows_progress_on_a_terminal(lab, hosts):
    jobs = {host: hosts.start(host) for host in "ab"}
    listed = hosts.json("ps", "a,b,idle")
    assert [(worker["host"], worker["pid"]) for worker in listed] == [(h, job.pid) for h, job in jobs.items()]
    seen = lab.folder / "seen"
    hosts.before_agent("a", f"until [ -e {shlex.quote(str(seen))} ]; do sleep 0.01; done")
    ours, theirs = pty.openpty()
    argv = [lab.python, "-m", "forksafe_prof", "ps", *hosts.flags("a,idle")]
    with subprocess.Popen(
        argv, env=lab.environment({"TERM": "xterm"}), stdout=subprocess.PIPE, stderr=theirs
    ) as command:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", 0) as terminal:
            while data := terminal.read(4096):
                shown += data
                if b"connecting" in shown:
                    seen.touch()
        assert command.stdout.read().split()[6:8] == [b"a", b"%d" % jobs["a"].pid]
    assert b"connecting" in shown and b"idle skipped: no armed process found" in shown


def test_with_no_host_to_trace_there_is_no_file(lab, hosts):
    hosts.before_agent("down", "exit 255")
    done = lab.fsprof("trace", *hosts.flags("down,idle"), "-o", "t.json", "--json", code=1)
    assert outcomes(json.loads(done.stdout)) == {"down": "failed", "idle": "skipped"}
    assert not (lab.folder / "t.json").exists()


def test_a_silent_host_is_left_out_after_the_timeout(lab, hosts):
    hosts.before_agent("mute", "read -r nothing; exit")
    done = lab.fsprof("ps", *hosts.flags("mute"), "--host-timeout", "200ms", code=1)
    assert "mute unresponsive: it did not answer for 200 ms" in done.stderr


def test_equal_stacks_of_several_hosts_are_grouped(lab, hosts):
    program = lab.script("import forksafe_prof.auto, os; os.write(1, b'\\n'); os.read(0, 1)")
    for host in "ab":
        lab.spawn(lab.python, program, env=hosts.env(host)).hear()
    hosts.before_agent("down", "exit 255")
    (group,) = hosts.json("stacks", "a,b,down", code=3)["groups"]
    assert [thread["host"] for thread in group["threads"]] == ["a", "b"]
    assert group["frames"][0]["file"] == program


def test_a_snapshot_names_the_host_on_which_a_worker_was_killed(lab, hosts):
    program = """
        import forksafe_prof.auto, forksafe_prof as fp, sys
        fp.set_role(sys.argv[1])
        with fp.span("last words"):
            tell() or hear()
    """
    flying = {"FSPROF_FLIGHT": "10m"}
    hosts.start("a", code=program, env=flying)
    hosts.start("b", "victim", program, flying).close()
    done = lab.fsprof("snapshot", *hosts.flags("a,b,idle"), "-o", "t.pftrace")
    assert "(victim) on b was killed" in done.stdout and "idle skipped: no flight recorder" in done.stderr
    assert [worker["host"] for worker in hosts.json("snapshot", "a,b", "-o", "t.json")["vanished"]] == ["b"]
    trace = lab.trace("t.json")
    assert [trace.processes[span["pid"]]["host"] for span in trace.spans(name="last words")] == ["a", "b"]
    assert not hosts.spools("a") and not hosts.spools("b")


def test_a_host_whose_workers_are_all_busy_has_failed(lab, hosts):
    free, busy = hosts.start("free"), hosts.start("busy")
    lab.start_fsprof("trace", "-d", "1h", env=hosts.env("busy"))
    assert busy.hear() == "recording"
    command = lab.start_fsprof("trace", *hosts.flags("free,busy"), "-d", "1h", "-o", "t.json", "--json")
    assert free.hear() == "recording"
    wait_for(lambda: len(hosts.spools("busy")) == 2)
    command.process.send_signal(signal.SIGINT)
    data = json.loads(command.finish(3).stdout)
    assert (
        outcomes(data) == outcomes(lab.trace("t.json").data["fsprof"]) == {"free": "traced", "busy": "failed"}
    )
    assert [process["outcome"] for process in data["processes"]] == ["traced", "busy"]


def test_a_signal_just_after_a_launcher_has_started_does_not_leave_it(lab, hosts):
    lab.at_start_up(
        "import os, subprocess\n"
        "class Popen(subprocess.Popen):\n"
        "    def __init__(self, *args, **options):\n"
        "        super().__init__(*args, **options)\n"
        "        with open('pid', 'w') as file: file.write(str(self.pid))\n"
        "        os.kill(os.getpid(), 15)\n"
        "subprocess.Popen = Popen\n"
    )
    hosts.before_agent("stuck", "exec sleep 60")
    lab.fsprof("ps", *hosts.flags("stuck"), env=shipped("launcher"), code=1)
    with pytest.raises(ProcessLookupError):
        os.kill(int((lab.folder / "pid").read_text()), signal.SIGKILL)


def test_a_launcher_that_ends_after_its_output_has_its_status_told(lab, hosts):
    hosts.before_agent("slow", "exec >&-; cat >/dev/null; echo gone >&2; exit 255")
    said = lab.fsprof("ps", *hosts.flags("slow"), code=1).stderr
    assert "slow failed: sh ended with status 255: gone" in said


def test_a_process_that_has_passed_the_agreed_step_is_noted(lab, hosts):
    hosts.start("c", "10", AT_STEP), hosts.start("d", "20", AT_STEP)
    meddle(lab, hosts, "d", '"pace"', "line = line.replace(b'[20, 20,', b'[10, 10,')")
    (note,) = hosts.json("trace", "c,d", *ONE_STEP, "-o", "t.json")["notes"]
    assert "began at steps 12 to 21" in note
