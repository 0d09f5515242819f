"""Ranks and jobs from the variables that MPI's launchers set. No MPI need be installed."""

import json

import pytest

OPEN_MPI = {"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 4, "PMIX_RANK": 1}
HELPERS = """
    import multiprocessing, os, subprocess, sys, forksafe_prof as fp
    CODE = "import forksafe_prof as fp; print(fp.status()['role'], flush=True)"

    def role():
        fp.start()
        tell(fp.status()["role"])

    def in_process(method):
        process = multiprocessing.get_context(method).Process(target=role, name="feeder")
        process.start(), process.join()

    def in_subprocess(**variables):
        subprocess.run([sys.executable, "-c", CODE], env=os.environ | variables)

    if __name__ == "__main__":
"""


@pytest.mark.parametrize(
    ("variables", "role", "world_size"),
    [
        (OPEN_MPI, "rank 1", 4),
        ({"PMI_RANK": 1, "PMI_SIZE": 4, "PMIX_RANK": 0}, "rank 1", 4),
        ({"MV2_COMM_WORLD_RANK": 1, "MV2_COMM_WORLD_SIZE": 4}, "rank 1", 4),
        ({"PMIX_RANK": 1, "SLURM_STEP_NUM_TASKS": 4}, "rank 1", 4),
        ({"PMIX_RANK": 1}, "rank 1", None),
        (OPEN_MPI | {"RANK": 9, "WORLD_SIZE": 32}, "rank 9", 32),
        ({"PMI_RANK": 0, "PMI_SIZE": 1}, "program0.py", None),
        ({"PMI_RANK": "x", "SLURM_PROCID": 1, "SLURM_NTASKS": 4}, "program0.py", None),
    ],
)
def test_a_trace_has_the_rank_and_the_size(lab, variables, role, world_size):
    lab.run("import forksafe_prof\nwith forksafe_prof.trace('t.json'): pass", env=variables)
    trace = lab.trace("t.json")
    assert trace.roles() == [role]
    assert trace.data.get("distributedInfo", {}).get("world_size") == world_size


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (
            "role(), in_process('fork'), in_process('spawn'), in_subprocess()",
            "rank 1,feeder,feeder,python -c",
        ),
        ("fp.start(); os.wait() if os.fork() else role()", "forked child"),
        ("in_process('fork'), in_process('spawn')", "feeder,feeder"),  # of a rank that is not armed
        ("fp.start(); in_subprocess(RANK='1', WORLD_SIZE='4')", "python -c"),  # it copied its own for torch
        ("fp.start(); in_subprocess(RANK='1', WORLD_SIZE='32')", "rank 1"),  # it launches a larger job
        ("fp.start(); os.execv(sys.executable, [sys.executable, '-c', CODE])", "rank 1"),
    ],
)
def test_only_the_rank_itself_is_named_as_one(lab, code, expected):
    assert lab.run(f"{HELPERS}        {code}", env=OPEN_MPI).splitlines() == expected.split(",")


# Starts two ranks with the variables in its first argument. One is behind a shell, and runs another program.
LAUNCHER = """
    import json, os, subprocess, sys
    code = "import forksafe_prof.auto; print(forksafe_prof.status()['job'])"
    open("other.py", "w").write(code)
    commands = [[sys.executable, "-c", code], ["sh", "-c", '"$@"; true', "sh", sys.executable, "other.py"]]
    for number, command in enumerate(commands):
        variables = {name: text.format(number) for name, text in json.loads(sys.argv[1]).items()}
        subprocess.run(command, env=os.environ | variables)
"""
PMI = {"PMI_RANK": "{}", "PMI_SIZE": "2"}


@pytest.mark.parametrize(
    ("variables", "arguments", "job"),
    [
        ({"PMIX_RANK": "{}", "PMIX_NAMESPACE": "prterun-host-77@{}"}, [], "mpi-prterun-host-77"),
        (PMI, ["--control-port", "host:4242"], "mpi-host:4242"),
        (PMI, [], "mpi-{pid}"),
        (PMI | {"I_MPI_HYDRA_UUID": "9d26"}, [], "mpi-9d26"),
        (PMI | {"FSPROF_JOB": "mine"}, [], "mine"),
        (PMI | {"SLURM_JOB_ID": "7"}, [], "7"),
    ],
)
def test_the_ranks_of_one_launcher_share_a_job(lab, variables, arguments, job):
    launcher = lab.start(LAUNCHER, json.dumps(variables), *arguments)
    assert launcher.finish().stdout.split() == [job.format(pid=launcher.pid)] * 2


def test_a_rank_that_runs_under_its_own_fsprof_run_is_in_that_job_too(lab):
    trace = lab.record("pass", env=OPEN_MPI | {"PMIX_NAMESPACE": "prterun-host-77@1"})
    assert [(it["role"], it["job"]) for it in trace.processes.values()] == [("rank 1", "mpi-prterun-host-77")]
