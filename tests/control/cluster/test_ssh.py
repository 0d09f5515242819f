"""Real OpenSSH servers, on hosts with their own pids and clocks."""

import json
from itertools import combinations

from tests.support import ROOT

# The true time of each tick lies between the starts of its two spans.
TICKING = """
    import os, sys, time, forksafe_prof.auto, forksafe_prof as fp
    tell(os.getpid())
    while True:
        with fp.span("before"):
            with fp.span("tick", true_us=time.monotonic_ns() / 1000 - int(sys.argv[1]) * 1e6):
                time.sleep(0.01)
        fp.step()
"""
WITH_PID_5000 = ("sh", "-c", 'echo 4999 > /proc/sys/kernel/ns_last_pid; "$@"; :', "-")


def bounds_us(trace):
    return {host["host"]: host["clock_uncertainty_us"] for host in trace.data["fsprof"]["hosts"]}


def test_hosts_with_equal_pids_and_unequal_clocks_make_one_trace(lab, nodes, perfetto):
    program = lab.script(TICKING)
    jobs = [nodes.spawn(h, *WITH_PID_5000, lab.python, program, nodes.skews_s[h]) for h in nodes.hosts]
    assert [job.hear() for job in jobs] == ["5000"] * 3
    (lab.folder / "hostfile").write_bytes(b"# ours\r\nnode1 slots=4\r\n\r\nnode2\r\nnode3\r\nnode1\r\n")
    nodes.fsprof("trace", "--hostfile", "hostfile", "--steps", "20", "-o", "t.json")
    trace = lab.trace("t.json")
    pids = {process["host"]: pid for pid, process in trace.processes.items()}
    assert list(pids) == nodes.hosts and {process["os_pid"] for process in trace.processes.values()} == {5000}

    bounds, true_less_shown = bounds_us(trace), {}
    for host, pid in pids.items():
        outers = trace.spans(name="before", pid=pid)
        ticks = [tick for tick in trace.spans(name="tick", pid=pid) if tick["ts"] > outers[1]["ts"]]
        pairs = [
            (max(o["ts"] for o in outers if o["ts"] <= t["ts"]), t["ts"], t["args"]["true_us"]) for t in ticks
        ]
        true_less_shown[host] = (
            max(true - to for _, to, true in pairs),
            min(true - since for since, _, true in pairs),
        )
    for one, other in combinations(nodes.hosts, 2):
        lows, highs = zip(true_less_shown[one], true_less_shown[other], strict=True)
        assert max(lows) - min(highs) <= bounds[one] + bounds[other] + 1
    for entry in trace.data["fsprof"]["hosts"]:
        error_us = entry["clock_offset_us"] - nodes.skews_s[entry["host"]] * 1e6
        assert abs(error_us) <= entry["clock_uncertainty_us"] + 100 < 1e6

    (counted,) = perfetto.query(
        trace.path,
        "select pid, process.name as name, count(*) as ticks from slice join thread_track on track_id = "
        "thread_track.id join thread using (utid) join process using (upid) "
        "where slice.name = 'tick' group by upid",
    )
    assert {row["pid"]: (row["name"].split()[-1], row["ticks"]) for row in counted} == {
        pid: (f"({host})", len(trace.spans(name="tick", pid=pid))) for host, pid in pids.items()
    }
    assert perfetto.errors(trace.path) == []

    nodes.unplug("node2")
    done = nodes.fsprof("ps", "--hosts", "node[1-3]", "--json", code=3)
    assert [(worker["host"], worker["pid"]) for worker in json.loads(done.stdout)] == [
        ("node1", 5000),
        ("node3", 5000),
    ]
    assert "node2 failed: ssh ended with status 255: ssh: connect to host node2" in done.stderr


STRAGGLER = """
    import runpy, sys
    from torch.optim.optimizer import register_optimizer_step_post_hook
    said = []
    register_optimizer_step_post_hook(lambda *details: said or said.append(tell()))
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_a_ddp_job_on_three_hosts_lines_up_and_its_straggler_is_blamed(lab, torch, nodes):
    job = {
        "FSPROF": 1,
        "WORLD_SIZE": 3,
        "MASTER_ADDR": "node1",
        "MASTER_PORT": 29500,
        "GLOO_SOCKET_IFNAME": "eth0",
    }
    argv = (lab.python, lab.script(STRAGGLER), ROOT / "examples/ddp_straggler.py", "--seconds", 600)
    ranks = [nodes.spawn(host, *argv, env=job | {"RANK": rank}) for rank, host in enumerate(nodes.hosts)]
    for rank in ranks:
        rank.hear()
    nodes.fsprof("trace", "--hosts", "node[1-3]", "--steps", "30", "--ops", "-o", "t.json")
    trace = lab.trace("t.json")
    placed = [(process["host"], process["role"]) for process in trace.processes.values()]
    assert placed == [("node1", "rank 0"), ("node2", "rank 1"), ("node3", "rank 2")]
    steps = [[step["name"] for step in trace.steps(pid=pid)] for pid in trace.processes]
    assert len(steps[0]) == 30 and steps[0] == steps[1] == steps[2]

    slack_us = sum(sorted(bounds_us(trace).values())[-2:])
    collectives = [trace.spans(name="gloo:all_reduce", pid=pid) for pid in trace.processes]
    assert len(collectives[0]) == 30 and slack_us < 1e6
    for same in zip(*collectives, strict=True):  # none can end before the last has begun
        assert max(each["ts"] for each in same) <= min(each["ts"] + each["dur"] for each in same) + slack_us
    first = json.loads(nodes.fsprof("report", "t.json", "--json").stdout)["findings"][0]
    assert "rank 1 on node2" in first["title"].lower() and "read_shard" in str(first)
