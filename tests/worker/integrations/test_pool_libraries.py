"""The real copies and users of multiprocessing: their workers' roles, and actions as a worker ends."""

import fcntl

import pytest

from tests.support import require, wait_for

# Each worker blocks in a task, so the daemon knows its role only if it was announced unasked.
BLOCKED = """
    import fcntl, os
    def block():
        tell(os.getpid())
        with open("gate") as gate:
            fcntl.flock(gate, fcntl.LOCK_SH)
"""
POOL = """
    if __name__ == "__main__":
        import {0}
        pool = {0}.get_context("{1}").Pool(2)
        [result.get() for result in [pool.apply_async(block) for _ in range(2)]]
        pool.terminate()
"""
JOBLIB = """
    import joblib
    joblib.Parallel(2, batch_size=1)(joblib.delayed(block)() for _ in range(2))
"""
TRACKER = "resource tracker"


@pytest.mark.parametrize(
    ("package", "code", "workers", "helpers"),
    [
        ("multiprocess", POOL.format("multiprocess", "fork"), "ForkPoolWorker-1 ForkPoolWorker-2", []),
        (
            "multiprocess",
            POOL.format("multiprocess", "spawn"),
            "SpawnPoolWorker-1 SpawnPoolWorker-2",
            [TRACKER],
        ),
        (
            "multiprocess",
            POOL.format("multiprocess", "forkserver"),
            "ForkServerPoolWorker-1 ForkServerPoolWorker-2",
            ["fork server", TRACKER],
        ),
        ("billiard", POOL.format("billiard", "fork"), "ForkPoolWorker-1 ForkPoolWorker-2", []),
        ("billiard", POOL.format("billiard", "spawn"), "SpawnPoolWorker-1 SpawnPoolWorker-2", [TRACKER]),
        ("joblib", JOBLIB, "LokyProcess-1 LokyProcess-2", [TRACKER]),
    ],
    ids=[
        "multiprocess-fork",
        "multiprocess-spawn",
        "multiprocess-forkserver",
        "billiard-fork",
        "billiard-spawn",
        "joblib",
    ],
)
def test_blocked_workers_and_their_helpers_are_named(lab, package, code, workers, helpers):
    require(package)
    lab.start_daemon()
    expected = {"program0.py", *workers.split(), *helpers}

    def all_named():
        roles = {pid: worker["role"] for pid, worker in lab.ps().items()}
        print(roles)  # shown if the wait fails
        return {*roles.values()} == expected and roles

    with open(lab.folder / "gate", "w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        job = lab.start(BLOCKED + code, env={"FSPROF": 1})
        pids = [int(job.hear()) for _ in range(2)]
        roles = wait_for(all_named)
    assert sorted(roles[pid] for pid in pids) == workers.split()
    job.finish()


def test_dask_workers_have_the_numbers_that_dask_gives_them(lab):
    require("distributed")
    lab.hang_s *= 2  # it mostly waits, while three interpreters import Dask
    program = """
        if __name__ == "__main__":
            import forksafe_prof.auto, multiprocessing
            from distributed import Client, LocalCluster
            multiprocessing.Process()  # so that multiprocessing's numbers are not Dask's
            local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
            with LocalCluster(n_workers=2, **local) as cluster, Client(cluster) as client:
                roles = client.run(lambda dask_worker: (dask_worker.name, forksafe_prof.status()["role"]))
                tell(sorted(roles.values()))
    """
    out = lab.start(program, env={"DASK_TEMPORARY_DIRECTORY": lab.folder}).finish().stdout
    assert out == "[(0, 'dask worker 0'), (1, 'dask worker 1')]\n"


def test_a_child_of_one_library_inside_a_child_of_another_has_its_own_name(lab):
    require("multiprocess"), require("billiard")
    out = lab.run("""
        import billiard, multiprocess, multiprocessing, os, forksafe_prof.auto

        def descend(*libraries):
            tell(forksafe_prof.status()["role"])
            if libraries:
                first, *rest = libraries
                child = first.get_context("fork").Process(target=descend, args=rest, name=first.__name__)
                child.start(), child.join()
            elif pid := os.fork():
                os.waitpid(pid, 0)
            else:
                tell(forksafe_prof.status()["role"])
                os._exit(0)

        descend(multiprocess, billiard, multiprocessing, multiprocess)
    """)
    names = ["multiprocess", "billiard", "multiprocessing", "multiprocess"]
    assert out.splitlines() == ["program0.py", *names, "forked child"]


# As the collectors of operators and of GPU activity ask.
ASK = """
    import os, forksafe_prof.auto

    def ask():
        from forksafe_prof._worker.integrations.table import INTEGRATIONS
        for integration in INTEGRATIONS:
            integration.call_at_exit(lambda: tell("last"), last=True)
            integration.call_at_exit(lambda: tell("exit"))
            integration.call_before_kill(lambda: tell("save"))
"""


@pytest.mark.parametrize("package", ["multiprocess", "billiard"])
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_exit_actions_run_once_as_a_child_ends(lab, package, method):
    require(package)
    code = f"""
    import multiprocessing.util, {package}
    if __name__ == "__main__":
        child = {package}.get_context("{method}").Process(target=ask)
        child.start(), child.join()
    """
    assert lab.run(ASK + code).split() == ["exit", "last"]


@pytest.mark.parametrize(
    ("package", "make", "call", "end"),
    [
        ("multiprocess", "multiprocess.get_context('fork').Pool(1)", "apply(ask)", "close(), pool.join()"),
        ("billiard", "billiard.get_context('fork').Pool(1)", "apply(ask)", "close(), pool.join()"),
        ("joblib", "joblib.externals.loky.ProcessPoolExecutor(1)", "submit(ask).result()", "shutdown()"),
    ],
    ids=["multiprocess", "billiard", "joblib"],
)
def test_a_pools_worker_saves_before_its_result_is_sent_and_again_as_it_ends(lab, package, make, call, end):
    require(package)
    code = f"""
    import {package}
    pool = {make}
    pool.{call}
    tell("result")
    pool.{end}
    """
    words = lab.run(ASK + code).split()
    assert words[:2] == ["save", "result"]
    assert [word for word in words[2:] if word != "save"] == ["exit", "last"]
