"""Arming changes variables for new interpreters, and leaves setproctitle all the room that it had."""

import json

import pytest

from tests.support import require

# Each is a variable that arming needs another value in, and what else makes it so.
CHANGED = {
    "FSPROF=true": {},
    "FSPROF=": {},
    "FSPROF_JOB=": {},
    "FSPROF_DIR=home": {},
    "FSPROF_CONFIG=config.toml": {},
    "FSPROF_RANK=0": {"RANK": "1", "WORLD_SIZE": "2"},
}
LONGEST_TITLE = """
    import setproctitle
    setproctitle.setproctitle("t" * 3000)
    tell(open("/proc/self/cmdline").read().startswith("t" * 3000))
"""


def run(lab, program, variable, is_first):
    """With the variable first or in the middle. Only what follows it has room for the title."""
    (lab.folder / "config.toml").touch()
    rest = lab.environment({variable.partition("=")[0]: None} | CHANGED[variable]) | {"ROOM": "r" * 3000}
    entries = [f"{name}={value}" for name, value in rest.items()]
    entries.insert(0 if is_first else 1, variable)
    done = lab.spawn("env", "-i", *entries, lab.python, lab.script(program)).finish()
    assert done.stderr == ""
    return done.stdout


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("variable", CHANGED)
def test_the_title_can_be_set_while_armed(lab, variable, is_first):
    require("setproctitle")
    assert run(lab, "\n    import forksafe_prof.auto" + LONGEST_TITLE, variable, is_first) == "True\n"


@pytest.mark.parametrize("sets_title", ["after stop()", "while armed"])
def test_stop_gives_children_the_environment_that_the_program_began_with(lab, sets_title):
    require("setproctitle")
    program = f"""
    import subprocess, setproctitle, forksafe_prof as fp
    def inherited(): return sorted(subprocess.check_output(["env", "-0"]).split(b"\\0"))
    before = inherited()
    for _ in range(2):
        fp.start()
        if {sets_title == "while armed"}: setproctitle.setproctitle("early")
        fp.stop()
        assert inherited() == before
    """
    assert run(lab, program + LONGEST_TITLE, "FSPROF_DIR=home", True) == "True\n"


@pytest.mark.parametrize("variable", CHANGED)
def test_a_new_interpreter_in_another_folder_is_armed_like_its_parent(lab, variable):
    program = """
        import subprocess, sys, forksafe_prof.auto
        code = "import json, os, forksafe_prof as fp; "
        code += "print(json.dumps([fp.status(), os.environ.get('FSPROF_RANK')]), flush=True)"
        exec(code)
        subprocess.run([sys.executable, "-c", code], cwd="/")
    """
    parent, child = (
        [status[key] for key in ("state", "job", "directory", "config", "problems")] + [rank]
        for status, rank in map(json.loads, run(lab, program, variable, True).splitlines())
    )
    assert child == parent and child[0] == "armed" and bool(child[-1]) == ("RANK" in CHANGED[variable])
