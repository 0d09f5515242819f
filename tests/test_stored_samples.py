"""Files of every released format version open whole. The samples are never regenerated."""

import json
import shutil
import struct

import pytest

from forksafe_prof._base.config_file import ConfigFile
from tests.support import ROOT, Trace

SAMPLES = ROOT / "tests/samples"

JUST_BOOTED = """
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *time) {
    static time_t boot_s;
    int status = syscall(SYS_clock_gettime, clock, time);
    if (clock == CLOCK_MONOTONIC && !boot_s) boot_s = time->tv_sec - 1;
    if (clock == CLOCK_MONOTONIC) time->tv_sec -= boot_s;
    return status;
}
"""


@pytest.fixture
def just_booted(lab):
    """An environment whose clock is behind every time in the samples, as after a crash and a reboot."""
    lab.compile_library(JUST_BOOTED)
    return {"LD_PRELOAD": f"{lab.env.get('LD_PRELOAD', '')} {lab.folder}/library.so"}


@pytest.mark.parametrize(
    ("sample", "categories"),
    [
        ("v1", {"user_annotation", "python_sample", "cpu_instant_event", "counter", "gc", "fork", "fsprof"}),
        ("v1-calls", {"python_function"}),
        ("v1-gpu", {"kernel", "gpu_memcpy", "gpu_memset", "cuda_driver", "cuda_runtime", "ac2g"}),
        ("v1-torch", {"cpu_op", "handoff", "batch"}),
    ],
)
def test_a_stored_spool_gives_all_that_its_stored_trace_held(lab, just_booted, sample, categories):
    shutil.copytree(SAMPLES / f"spool-{sample}", lab.folder / "spool")
    lab.fsprof("recover", "spool", "-o", "t.json", env=just_booted)
    now, then = lab.trace("t.json"), Trace(SAMPLES / f"trace-{sample}.json")
    assert {event.get("cat") for event in then.events} >= categories
    for event in now.samples():
        del event["args"]["cpu_start_us"], event["args"]["cpu_us"]  # the stored traces are older than these
    for event in now.events:
        event.get("args", {}).pop("External id", None)
    assert [event for event in then.events if event not in now.events] == []
    for pid, process in then.processes.items():
        assert process.items() <= now.processes[pid].items()


def states_of(trace):
    return [event for event in trace.events if event.get("cat") in ("python_state", "native_state")]


def test_a_stored_spool_of_version_2_gives_its_lines_and_states(lab, just_booted):
    shutil.copytree(SAMPLES / "spool-v2", lab.folder / "spool")
    lab.fsprof("recover", "spool", "-o", "t.json", env=just_booted)
    now, then = lab.trace("t.json"), Trace(SAMPLES / "trace-v2.json.gz")
    assert {state["args"]["wait"] for state in states_of(then)} >= {"core", "lock", "pipe", "sleep"}
    assert all(
        state["args"].pop("stack") for state in now.find(cat="python_state")
    )  # the stored one has none
    assert [event for event in then.samples() + states_of(then) if event not in now.events] == []
    for pid, process in then.processes.items():
        assert process.items() <= now.processes[pid].items()


def test_a_stored_thinned_spool_and_its_trace_give_all_their_time_and_spans(lab, just_booted):
    shutil.unpack_archive(SAMPLES / "spool-v2-thinned.zip", lab.folder / "spool")
    lab.fsprof("recover", "spool", "-o", "t.json", env=just_booted)
    now, then = lab.trace("t.json"), Trace(SAMPLES / "trace-v2-thinned.json.gz")
    assert [event for event in then.events if event not in now.events] == []
    worker, pool = json.loads(lab.fsprof("report", SAMPLES / "trace-v2-thinned.json.gz", "--json").stdout)[
        "roles"
    ]
    assert (worker["thread_time_s"], worker["spans"][0]["count"]) == (9, 890)
    assert (pool["thread_time_s"], pool["processes"]) == (pytest.approx(2.4), 12)


def test_a_stored_ring_of_version_2_gives_its_workers_last_moments(lab, just_booted):
    lab.home.mkdir(0o700)
    shutil.unpack_archive(SAMPLES / "flight-v2.zip", lab.home)
    (worker,) = json.loads(lab.fsprof("snapshot", "-o", "t.json", "--json").stdout)["vanished"]
    last = {thread["name"]: (thread["frames"][-1]["line"], thread["state"]) for thread in worker["threads"]}
    assert last == {"MainThread": (16, "sleep"), "reader": (3, "pipe"), "deep": (5, "lock")}
    assert {state["cat"] for state in states_of(lab.trace("t.json"))} == {"python_state", "native_state"}


def role_in(lab, name):
    return json.loads(lab.fsprof("report", SAMPLES / name, "--json").stdout)["roles"][0]


@pytest.mark.parametrize("name", ["trace-v1.json", "trace-v1.pftrace"])
def test_a_stored_trace_of_version_1_gives_its_functions(lab, name):
    role = role_in(lab, name)
    assert role["by_self"] and role["by_total"] and role["by_line"] == []


@pytest.mark.parametrize("name", ["trace-v2.json.gz", "trace-v2.pftrace"])
def test_a_stored_trace_of_version_2_gives_its_lines_and_waits(lab, name):
    waits = {row["line"]: row["self"]["waits_s"] for row in role_in(lab, name)["by_line"]}
    longest = {line: max(seconds, key=seconds.get) for line, seconds in waits.items()}
    assert longest.items() >= {3: "pipe", 5: "lock", 14: "core", 16: "sleep"}.items()


def test_a_timed_capture_that_a_crash_cut_short_does_not_claim_its_whole_window(lab, just_booted):
    spool = shutil.copytree(SAMPLES / "spool-v1-calls", lab.folder / "spool")
    with open(spool / "control", "r+b") as control:
        (start_ns,) = struct.unpack_from("<Q", control.read(24), 16)
        control.write(struct.pack("<Q", start_ns + 3600 * 10**9))
    result = json.loads(lab.fsprof("recover", spool, "--json", env=just_booted).stdout)
    assert result["duration_s"] == pytest.approx(0.026, abs=0.001)
    assert result["notes"] == ["the capture stopped because the process that began it had ended"]


def test_a_snapshot_of_an_earlier_boot_that_could_not_be_saved_is_recovered_whole(lab, just_booted):
    lab.home.mkdir(0o700)
    shutil.unpack_archive(SAMPLES / "flight-v1.zip", lab.home)
    lab.fsprof("snapshot", "-o", "direct.json")
    lab.run("""
        import os
        from forksafe_prof._control.local.snapshot import take_snapshot
        from forksafe_prof._spool.selection import Selection
        take_snapshot(os.environ["FSPROF_DIR"], Selection(), "never-written.json")
    """)
    lab.fsprof("recover", "-o", "recovered.json", env=just_booted)
    assert lab.trace("recovered.json").spans() == lab.trace("direct.json").spans() != []


def test_a_spool_from_a_later_version_is_refused_and_kept(lab):
    spool = shutil.copytree(SAMPLES / "spool-v1", lab.folder / "spool")
    with open(spool / "control", "r+b") as control:
        control.seek(8)
        control.write(b"\x63")
    assert "spool format 99" in lab.fsprof("recover", spool, code=1).stderr
    assert len(list(spool.iterdir())) == len(list((SAMPLES / "spool-v1").iterdir()))


def test_a_version_1_config_file(monkeypatch):
    monkeypatch.setenv("FSPROF_CONFIG", str(SAMPLES / "config-v1.toml"))
    expected = {"python": "sample", "rate": 200, "max_size": 500_000_000, "fork_deadline": 0.25}
    assert expected.items() <= ConfigFile().settings.as_data().items()
