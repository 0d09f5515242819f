"""The long deadlines that keep a stall from failing the other tests are really in force."""

import importlib

import pytest

from tests import patience
from tests.support import shipped


@pytest.mark.parametrize(("module", "attribute"), [change[1:3] for change in patience.CHANGES])
def test_what_is_lengthened_exists(module, attribute):
    assert hasattr(*patience.locate(importlib.import_module(f"forksafe_prof.{module}"), attribute))


@pytest.mark.parametrize("env", [{}, {"FSPROF": 1}], ids=["armed by the program", "armed by the .pth entry"])
def test_the_fork_deadline_is_long_unless_a_test_asks_for_the_shipped_one(lab, env):
    program = """
        import forksafe_prof.auto
        from forksafe_prof._worker.fork.hooks import protocol
        tell(forksafe_prof.status()["settings"]["fork_deadline"], protocol.deadline_ns / 1e9)
    """
    assert lab.run(program, env=env) == "60.0 60.0\n"
    assert lab.run(program, env=env | shipped("fork")) == "0.1 0.1\n"
