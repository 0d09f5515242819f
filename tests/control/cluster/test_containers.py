"""Workers in pid namespaces of their own that share the host's FSPROF_DIR."""

from tests.control.cluster.network import require
from tests.control.cluster.simulated import JOB


def test_two_containers_whose_workers_are_both_pid_1_stay_apart(lab):
    require()
    lab.start_daemon()
    program = lab.script(JOB.replace("tell()", 'wait_for(lambda: fp.status()["connected"]); tell()'))
    for name in ("one", "two"):
        container = ("unshare", "--pid", "--net", "--mount-proc", "--fork", "--kill-child")
        lab.spawn(*container, lab.python, program, name, env={"FSPROF_JOB": "pair"}).hear()
    assert sorted(worker["role"] for worker in lab.ps().values()) == ["one", "two"]
    lab.fsprof("trace", "--job", "pair", "--steps", "2", "-o", "t.json")
    trace = lab.trace("t.json")
    assert [(p["os_pid"], p["outcome"]) for p in trace.processes.values()] == [(1, "traced")] * 2
    for pid, process in trace.processes.items():
        assert {span["args"]["by"] for span in trace.spans(name="work", pid=pid)} == {process["role"]}
