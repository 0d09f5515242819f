"""The real pytest-xdist, whose workers are `python -c` programs that learn their names later."""

import pytest

from tests.support import require, wait_for

TESTS = """
import os, subprocess, sys
import forksafe_prof.auto

def test_roles(worker_id):
    assert forksafe_prof.status()["role"] == f"pytest worker {worker_id[2:]}"
    code = "import _pytest.config, forksafe_prof; print(forksafe_prof.status()['role'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "python -c\\n"
    if not (pid := os.fork()):
        os._exit(forksafe_prof.status()["role"] != "forked child")
    assert os.waitpid(pid, 0)[1] == 0
"""
# As when this runs inside a worker of another pytest.
OUTER = {"PYTEST_XDIST_WORKER": "gw7", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}


@pytest.fixture
def command(lab):
    require("xdist")
    (lab.folder / "test_it.py").write_text(TESTS)
    return [lab.python, "-m", "pytest", "-p", "xdist.plugin", "--dist=each", "--basetemp=temporary"]


def test_workers_that_block_as_they_start_are_named(lab, command):
    lab.start_daemon()
    (lab.folder / "conftest.py").write_text(
        "import os, threading\nif os.environ['PYTEST_XDIST_WORKER'] != 'gw7':\n    threading.Event().wait()\n"
    )
    lab.spawn(*command, "-n2", env=OUTER | {"FSPROF": 1})
    expected = ["pytest", "pytest worker 0", "pytest worker 1"]
    wait_for(lambda: sorted(worker["role"] for worker in lab.ps().values()) == expected)


def test_a_worker_that_a_test_arms_is_named_and_its_children_are_not(lab, command):
    assert "1 passed" in lab.spawn(*command, "-n1", env=OUTER).finish().stdout
