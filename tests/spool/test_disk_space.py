"""What we write in FSPROF_DIR never takes a disk's last space, and old rings give theirs back."""

import json
import os
import subprocess
import time

import pytest

from tests.control.dynolog.peers import unshared
from tests.support import wait_for

MARGIN = 8_000_000
SMALL_FILES = 100_000  # the owner's notes and the rounding to blocks, which the margin is not kept against
NEARLY_FULL = "the disk of FSPROF_DIR is nearly full"
FLIGHT = {"FSPROF": "1", "FSPROF_FLIGHT": "10m", "PYTHONWARNINGS": "ignore::DeprecationWarning"}
DAY_S = 24 * 3600
IMPORTS = """
    import json, os, signal, struct, subprocess, sys, forksafe_prof as fp
    home = os.environ["FSPROF_DIR"]
    def free(): return os.statvfs(home).f_bavail * os.statvfs(home).f_frsize
    def problems(): return " ".join(problem["message"] for problem in fp.status()["problems"])
    def fill(size):
        with open(home + "/the job's own", "wb") as file:
            os.posix_fallocate(file.fileno(), 0, size)
    def in_children(count, work):
        for _ in range(count):
            if os.fork() == 0:
                work()
                os._exit(0)
        assert [os.wait()[1] for _ in range(count)] == [0] * count
    def await_samples():
        wait_for(lambda: any(name.endswith("-3-0.seg") for _, _, names in os.walk(home) for name in names))
    def record_until_stopped():
        while fp.status()["state"] == "recording":
            for _ in range(100):
                fp.instant("x" * 2000)
    def flood():
        for _ in range(10_000):
            fp.instant("x" * 2000)
"""


def on_own_disk(lab, options, program, *command, env=None, kind="tmpfs"):
    """Runs a program, under any command of ours, with FSPROF_DIR on a new file system."""
    lab.home.mkdir(0o700)
    mount = f"mount -t {'tmpfs' if kind == 'overlay' else kind} -o {options},mode=700 none {lab.home}"
    if kind == "overlay":  # as /tmp is in a container
        layers = f"lowerdir={lab.home}/lower,upperdir={lab.home}/upper,workdir={lab.home}/work"
        mount += f" && mkdir -m 700 {lab.home}/lower {lab.home}/upper {lab.home}/work"
        mount += f" && mount -t overlay -o {layers} none {lab.home}"
        if subprocess.run([*unshared("--mount"), "sh", "-c", mount], capture_output=True).returncode:
            pytest.skip("cannot mount an overlay here")
    ours = (lab.python, "-m", "forksafe_prof", *command) if command else ()
    argv = (*ours, lab.python, lab.script(IMPORTS + program))
    return lab.spawn(*unshared("--mount"), "sh", "-c", f'{mount} && exec "$@"', "-", *argv, env=env).finish()


@pytest.mark.parametrize("mode", ["sample", "calls"])
def test_a_flood_keeps_within_the_disks_room_and_the_capture_goes_on(lab, mode):
    program = f"""
    with fp.trace("t.json", python="{mode}"):
        flood()
        tell(json.dumps([free(), fp.status()["state"]]))
    """
    free, state = json.loads(on_own_disk(lab, "size=16m", program).stdout)
    assert MARGIN + 1_000_000 < free < MARGIN + 4_000_000 and state == "recording"
    (process,) = lab.trace("t.json").processes.values()
    assert NEARLY_FULL in process["reason"] and process["dropped"] > 5000


def test_a_capture_stops_at_the_margin_and_says_why_and_the_jobs_own_write_succeeds(lab):
    program = """
    fp.instant("before")
    fill(free() - 8_000_000)
    record_until_stopped()
    tell(json.dumps([free(), problems()]))
    fill(os.path.getsize(home + "/the job's own") + 5_000_000)
    """
    done = on_own_disk(lab, "size=16m", program, "run", "-o", "t.json")
    free, problems = json.loads(done.stdout)
    assert MARGIN - SMALL_FILES < free < MARGIN + 2_000_000
    trace = lab.trace("t.json")
    (process,) = trace.processes.values()
    for said in (problems, done.stderr, trace.data["fsprof"]["hosts"][0]["reason"], process["reason"]):
        assert NEARLY_FULL in said
    assert trace.find(name="before")


def test_workers_that_reserve_at_the_same_time_keep_the_margin_together(lab):
    program = """
    in_children(8, flood)
    tell(free())
    """
    done = on_own_disk(lab, "size=24m", program, "run", "-o", "t.json")
    assert int(done.stdout) > MARGIN - SMALL_FILES


def test_a_disk_that_the_job_itself_fills_ends_the_capture_with_no_sigbus(lab):
    program = """
    with fp.trace("t.json"):
        fp.instant("before")
        await_samples()
        with open(home + "/the job's own", "wb", buffering=0) as file:
            file.write(bytes(10 << 20))
        in_children(1, lambda: fp.instant("child"))
        record_until_stopped()
    """
    on_own_disk(lab, "size=10m", program)
    trace = lab.trace("t.json")
    assert trace.find(name="before") and NEARLY_FULL in trace.data["fsprof"]["hosts"][0]["reason"]


def test_the_last_inodes_are_left_too(lab):
    program = """
    while fp.status()["state"] == "recording":
        in_children(1, lambda: fp.instant("mark"))
    tell(os.statvfs(home).f_favail)
    """
    done = on_own_disk(lab, "size=100m,nr_inodes=60", program, "run", "-o", "t.json")
    assert int(done.stdout) >= 10 and NEARLY_FULL in done.stderr


def test_with_no_room_to_begin_the_error_has_the_figures_and_nothing_is_left(lab):
    program = """
    with fp.trace("t.json") as block:
        pass
    tell(json.dumps([block.error, os.listdir(home)]))
    """
    error, files = json.loads(on_own_disk(lab, "size=4m", program).stdout)
    assert "is nearly full: its disk has 4.19 MB free, and the last 8 MB are left" in error and files == []


def test_on_a_disk_that_is_past_the_margin_already_a_tenth_of_what_is_free_is_used(lab):
    program = """
    fill(free() - 14_000_000)  # the margin is 15.7 MB
    with fp.trace("t.json"):
        flood()
        tell(free())
    """
    assert 12_600_000 - SMALL_FILES < int(on_own_disk(lab, "size=150m", program).stdout) < 14_000_000
    assert lab.trace("t.json").find(cat="cpu_instant_event")


def test_a_file_system_that_reports_no_sizes_has_no_margin(lab):
    program = """
    assert os.statvfs(home).f_blocks == 0
    fp.instant("mark")
    """
    on_own_disk(lab, "rw", program, "run", "-o", "t.json", kind="ramfs")
    assert lab.trace("t.json").find(name="mark")


def test_rings_keep_the_margin_and_a_snapshot_of_them_can_still_be_taken(lab):
    program = """
    (reports, report), (released, release) = os.pipe(), os.pipe()
    for _ in range(12):
        if os.fork() == 0:
            os.close(release)
            os.write(report, b"y" if "nearly full" in problems() else b"n")
            os._exit(len(os.read(released, 1)))
    lacking = sum(os.read(reports, 1) == b"y" for _ in range(12))
    snapshot = [sys.executable, "-m", "forksafe_prof", "snapshot", "--json", "-o", "past.json"]
    notes = json.loads(subprocess.check_output(snapshot, env=os.environ | {"FSPROF": "0"}))["notes"]
    tell(json.dumps([free(), lacking, notes]))
    """
    free, lacking, notes = json.loads(on_own_disk(lab, "size=16m", program, env=FLIGHT).stdout)
    assert free >= MARGIN and lacking >= 5
    assert any(note.startswith(f"some workers got no ring: {NEARLY_FULL}") for note in notes)


def test_a_snapshot_does_not_take_the_last_space_either(lab):
    program = """
    fill(free() - 5_000_000)
    snapshot = [sys.executable, "-m", "forksafe_prof", "snapshot", "-o", "past.json"]
    tell(subprocess.call(snapshot, env=os.environ | {"FSPROF": "0"}), os.listdir(home + "/spools"))
    """
    done = on_own_disk(lab, "size=16m", program, env=FLIGHT)
    assert done.stdout == "1 []\n" and NEARLY_FULL in done.stderr


def test_at_the_margin_new_workers_still_get_the_rings_of_ended_ones(lab):
    program = """
    for _ in range(20):
        in_children(1, lambda: (fp.start(), tell(fp.status()["flight"])))
    assert free() >= 8_000_000
    """
    unarmed = FLIGHT | {"FSPROF": None}  # or the parent could be shrinking the ring that a child is to get
    assert on_own_disk(lab, "size=12m", program, env=unarmed).stdout.split() == ["600.0"] * 20


def test_at_the_margin_a_ring_whose_shrinking_was_cut_short_is_not_taken_for_a_whole_one(lab):
    lab.compile_library("#include <unistd.h>\nint futimens() { _exit(7); }")  # once its blocks are freed
    program = """
    def start_workers():
        for _ in range(5):
            in_children(1, lambda: (fp.start(), tell(fp.status()["flight"])))
    start_workers()
    sweep = f"from forksafe_prof._spool import disk; disk.sweep_rings({home!r})"
    preload = {"LD_PRELOAD": os.environ.get("LD_PRELOAD", "") + " ./library.so"}
    assert subprocess.call([sys.executable, "-c", sweep], env=os.environ | preload) == 7
    start_workers()
    """
    unarmed = FLIGHT | {"FSPROF": None}
    assert on_own_disk(lab, "size=12m", program, env=unarmed).stdout.split() == ["600.0"] * 10


def leave_rings(lab, *ages_days):
    """Of workers that were killed that long ago."""
    program = """
    with fp.span("last"):
        tell()
        hear()
    """
    workers = [lab.start(IMPORTS + program, env=FLIGHT) for _ in ages_days]
    for worker in workers:
        worker.hear()
    for worker in workers:
        worker.process.kill()
    for worker in workers:
        worker.finish(None)
    rings = sorted(lab.home.glob("flight/*.ring"))
    for ring, days in zip(rings, ages_days, strict=True):
        os.utime(ring, (time.time() - days * DAY_S,) * 2)
    return rings


@pytest.mark.parametrize("later", ["a capture", "a flight recorder"])
def test_an_ended_workers_ring_shrinks_and_after_a_week_it_goes(lab, later):
    expired, kept = leave_rings(lab, 8, 4)
    if later == "a capture":
        lab.start_fsprof("run", "-o", "t.json", "cat")
    else:
        lab.start("hear()", env=FLIGHT)
    wait_for(lambda: not expired.exists() and kept.stat().st_blocks * 512 < 100_000)
    wait_for(lambda: time.time() - kept.stat().st_mtime > 3 * DAY_S)
    lab.fsprof("snapshot", "--last", "1h", "-o", "past.json")
    assert len(lab.trace("past.json").spans(name="last")) == 1


def test_a_ring_still_shrinks_if_the_first_process_to_try_ends_halfway(lab):
    (ring,) = leave_rings(lab, 0)
    lab.compile_library("#include <unistd.h>\nint fallocate64() { _exit(7); }")
    sweep = "from forksafe_prof._spool import disk; disk.sweep_rings(_os.environ['FSPROF_DIR'])"
    preload = f"{os.environ.get('LD_PRELOAD', '')} {lab.folder}/library.so"
    lab.start(sweep, env={"LD_PRELOAD": preload}).finish(7)
    lab.run(sweep)
    assert ring.stat().st_blocks * 512 < 100_000


@pytest.mark.parametrize("kind", ["tmpfs", "overlay"])
def test_a_live_workers_ring_keeps_its_blocks_even_if_it_is_taken_for_dead(lab, kind):
    program = """
    from forksafe_prof._spool import disk
    if (pid := os.fork()) == 0:
        fp.start()
        os.kill(os.getpid(), signal.SIGSTOP)
    os.waitpid(pid, os.WUNTRACED)
    os.chmod(home + "/flight/index", 0o600)
    with open(home + "/flight/index", "r+b") as index:  # as if it were in another namespace, and long silent
        os.pwrite(index.fileno(), struct.pack("<IIQ", pid, 1, 1 << 62), 64)
    disk.sweep_rings(home)
    ring = os.stat(home + "/flight/0.ring")
    os.kill(pid, signal.SIGKILL)
    tell(ring.st_blocks * 512 >= ring.st_size)
    """
    assert on_own_disk(lab, "rw", program, env=FLIGHT | {"FSPROF": None}, kind=kind).stdout == "True\n"
