"""`fsprof merge`, and {host} and {rank} in the names of traces."""

import json
import os

import pytest

FORKS = """
    import os, time, forksafe_prof as fp
    with fp.span("parent", wall_ns=time.time_ns()):
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
"""


def kineto(rank, base_ns):
    """As torch's profiler writes it, less most events. Both ranks have one pid, as in containers."""
    events = [
        {
            "ph": "X",
            "cat": "cpu_op",
            "name": "aten::mm",
            "pid": 7,
            "tid": 7,
            "ts": 10.5,
            "dur": 5,
            "args": {"External id": 4},
        },
        {
            "ph": "X",
            "cat": "kernel",
            "name": "gemm",
            "pid": 0,
            "tid": 3,
            "ts": 20,
            "dur": 5,
            "args": {"correlation": 1, "External id": 4},
        },
        {"ph": "s", "cat": "ac2g", "name": "ac2g", "id": 1, "pid": 7, "tid": 7, "ts": 11},
        {"ph": "f", "cat": "ac2g", "name": "ac2g", "id": 1, "bp": "e", "pid": 0, "tid": 3, "ts": 20},
        {
            "ph": "X",
            "cat": "Trace",
            "name": "PyTorch Profiler",
            "pid": "Spans",
            "tid": "PyTorch",
            "ts": 0,
            "dur": 30,
        },
    ]
    return json.dumps(
        {"distributedInfo": {"rank": rank}, "traceEvents": events, "baseTimeNanoseconds": base_ns}
    )


def test_traces_named_by_host_and_rank_join_on_one_clock(lab, perfetto):
    program, host = lab.script(FORKS), os.uname().nodename
    for env in ({"SLURM_PROCID": 0}, {"SLURM_PROCID": 0, "RANK": 1}):
        lab.fsprof("run", "-o", "t_{host}_{rank}.json", "--", lab.python, program, env=env)
    names = [f"t_{host}_{rank}.json" for rank in (0, 1)]
    # The first once more, as another host with the same pids would have written it.
    (lab.folder / "twin.json").write_text((lab.folder / names[0]).read_text().replace(f'"{host}"', '"twin"'))
    done = lab.fsprof("merge", *names, "twin.json", f"./{names[0]}", "-o", "all.json")
    assert "Merged 3 files: 6 processes on 2 hosts" in done.stdout
    merged, parts = lab.trace("all.json"), [lab.trace(name) for name in (*names, "twin.json")]
    assert len(merged.events) == sum(len(part.events) for part in parts)

    def unix_times_ns(trace):
        return [
            trace.data["baseTimeNanoseconds"] + round(span["ts"] * 1000)
            for span in trace.spans(name="parent")
        ]

    assert unix_times_ns(merged) == sorted(time_ns for part in parts for time_ns in unix_times_ns(part))
    for process in merged.processes.values():
        parent = merged.processes.get(process["ppid"])
        assert (parent["host"] == process["host"]) if process["role"] == "forked child" else not parent
        (recording,) = merged.find(name="recording", pid=process["pid"])
        assert recording["ts"] == pytest.approx(process["start_us"], abs=0.01)
    assert perfetto.errors(merged.path) == []
    assert perfetto.query(merged.path, "select count(*) as arrows from flow") == [[{"arrows": 3}]]

    lab.fsprof("merge", "all.json", "-o", "again.json.gz")
    assert lab.trace("again.json.gz").processes == merged.processes


def test_the_files_of_one_capture_join_as_that_capture(lab):
    lab.fsprof("run", "--per-process", "-o", "t.json", "--", lab.python, lab.script(FORKS))
    lab.fsprof("merge", *lab.folder.glob("t_*.json"), "-o", "all.json")
    child, parent = sorted(lab.trace("all.json").processes.values(), key=lambda process: process["role"])
    assert child["ppid"] == parent["pid"] == parent["os_pid"]


def test_kinetos_traces_keep_their_ranks_and_a_gap_is_pointed_out(lab):
    for rank in (0, 1):
        (lab.folder / f"r{rank}.json").write_text(kineto(rank, (1_700_000_000 + 9 * rank) * 10**9))
    assert (
        "r1.json begins 9.0 s after r0.json ends"
        in lab.fsprof("merge", "r0.json", "r1.json", "-o", "t.json").stdout
    )
    trace = lab.trace("t.json")
    operators = trace.find(cat="cpu_op")
    assert [(trace.processes[op["pid"]]["role"], op["ts"]) for op in operators] == [
        ("rank 0", 10.5),
        ("rank 1", 9_000_010.5),
    ]
    assert len({kernel["pid"] for kernel in trace.find(cat="kernel")}) == 2
    assert len({kernel["args"]["correlation"] for kernel in trace.find(cat="kernel")}) == 2
    ids = [[event["args"]["External id"] for event in trace.find(cat=cat)] for cat in ("cpu_op", "kernel")]
    assert ids[0] == ids[1] and len(set(ids[0])) == 2
    assert len({arrow["id"] for arrow in trace.find(cat="ac2g")}) == 2


def test_a_merged_trace_keeps_its_gpu_work_apart_when_merged_again(lab):
    for rank in range(3):
        (lab.folder / f"r{rank}.json").write_text(kineto(rank, 10**18))
    lab.fsprof("merge", "r0.json", "r1.json", "-o", "t.json")
    lab.fsprof("merge", "t.json", "r2.json", "-o", "all.json")
    assert len({kernel["args"]["correlation"] for kernel in lab.trace("all.json").find(cat="kernel")}) == 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        (kineto(1, 0)[:300], "cut off"),
        ('{"traceEvents": [], "baseTimeNanoseconds": "noon"}', "not a time"),
        ('{"traceEvents": [], "fsprof": {"version": 1, "hosts": 5}}', "damaged"),
        (
            '{"traceEvents": [], "fsprof": {"version": 1, "hosts": [], "processes": [{"pid":1,"ppid":0}]}}',
            "damaged",
        ),
        ('{"traceEvents": [], "fsprof": {"version": 3}}', "needs a newer"),
    ],
)
def test_a_bad_file_is_named_and_an_older_result_is_kept(lab, content, cause):
    for name, text in {"good.json": kineto(0, 0), "bad.json": content, "t.json": kineto(1, 0)}.items():
        (lab.folder / name).write_text(text)
    said = lab.fsprof("merge", "good.json", "bad.json", "-o", "t.json", code=1).stderr
    assert "bad.json" in said and cause in said and (lab.folder / "t.json").read_text() == kineto(1, 0)
    assert "one of the files to merge" in lab.fsprof("merge", "good.json", "-o", "good.json", code=2).stderr


def test_a_rank_that_no_launcher_gave_is_not_guessed(lab):
    said = lab.fsprof("run", "-o", "t_{rank}.json", "--", "true", code=2, env={"RANK": None}).stderr
    assert "cannot fill in {rank}" in said
