"""Unmodified PyTorch, with KINETO_USE_DAEMON and without our runtime, against our daemon."""

import json

from tests.control.dynolog.peers import Dyno, start_pool
from tests.support import wait_for

TRAIN = """
    import sys, time, torch
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for number in range(10**9):
        model(torch.ones(3, 4)).sum().backward()
        optimizer.step()
        if number == 2:
            tell("forksafe_prof" in sys.modules)
        time.sleep(0.02)
"""


def start_training(lab, env):
    (lab.folder / "kineto.conf").write_text("ON_DEMAND_CONFIG_UPDATE_INTERVAL_SECS=1\n")
    return lab.start(TRAIN, env={"KINETO_USE_DAEMON": 1, "KINETO_CONFIG": lab.folder / "kineto.conf", **env})


def test_plain_torch_is_listed_and_traced_by_duration_and_by_iterations(lab, perfetto):
    dyno = Dyno(lab)
    job = start_training(lab, {"SLURM_JOB_ID": 4242})
    assert job.hear() == "False"
    workers = start_pool(lab, 1)
    listed = wait_for(lambda: lab.ps().get(job.pid))
    assert (listed["role"], listed["job"], listed["state"]) == ("kineto client", "4242", "armed")

    # A stall can take all of a timed window, so operators are looked for only in those by steps.
    lab.fsprof("trace", "-d", "1s", "--job", 4242, "-o", "timed.json")
    assert lab.trace("timed.json").processes[job.pid]["outcome"] == "traced"

    lab.fsprof("trace", "--steps", 3, "--record-shapes", "-o", "steps.json")
    trace = lab.trace("steps.json")
    assert {pid: p["outcome"] for pid, p in trace.processes.items()} == dict.fromkeys(
        [job.pid, *workers], "traced"
    )
    shapes = [op["args"]["Input Dims"] for op in trace.find(name="aten::linear", pid=job.pid)]
    assert shapes == [[[3, 4], [2, 4], [2]]] * 3
    assert trace.spans(name="work", pid=workers[1]) and perfetto.errors(trace.path) == []

    lines = ("PROFILE_START_ITERATION=0", "PROFILE_START_ITERATION_ROUNDUP=10", "ACTIVITIES_ITERATIONS=2")
    assert dyno.gputrace("dyno.json", *lines, job=4242)["activityProfilersTriggered"] == [job.pid]
    (path,) = dyno.wait_for_files("dyno.json", [job.pid], lab.hang_s)
    events = json.loads((lab.folder / path).read_text())["traceEvents"]
    assert [event["name"] for event in events].count("aten::linear") == 2


def test_armed_torch_that_also_polls_is_traced_once_by_us(lab):
    dyno = Dyno(lab)
    job = start_training(lab, {"FSPROF": 1})
    assert job.hear() == "True"
    assert [worker["role"] for worker in lab.ps().values()] == ["program0.py"]
    lines = ("PROFILE_START_ITERATION=0", "PROFILE_START_ITERATION_ROUNDUP=1", "ACTIVITIES_ITERATIONS=3")
    reply = dyno.gputrace("t.json", *lines, on=["PROFILE_REPORT_INPUT_SHAPES", "PROFILE_WITH_STACK"])
    assert reply["processesMatched"] == [job.pid]
    trace = lab.trace(*dyno.wait_for_files("t.json", [job.pid], lab.hang_s))
    shapes = [op["args"]["Input Dims"] for op in trace.find(name="aten::linear")]
    assert shapes == [[[3, 4], [2, 4], [2]]] * 3 and len(trace.steps()) == 3
    assert len(trace.find(cat="python_function", name="Linear.forward")) == 3
