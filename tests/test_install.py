"""Building and installing, away from the checkout, and the .pth entry under each way to do it."""

import os
import re
import subprocess
import sys
import sysconfig
import tomllib

import pytest

from tests.cli.test_main_job import METHODS, POOL_JOB, await_everyone
from tests.programs import capture, end_capture
from tests.support import ROOT

pytestmark = [pytest.mark.install, pytest.mark.timeout(600)]
IS_ARMED = "m = _sys.modules.get('forksafe_prof'); tell(m.status()['state'] if m else 'not imported')"


def call(*argv, cwd=None):
    env = os.environ | {"CFLAGS": "-O0 -g0"}  # most of the time goes on optimising, which is not under test
    done = subprocess.run(list(map(str, argv)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("way", ["wheel", "git", "editable"])
def test_the_pth_entry_arms_new_interpreters_until_uninstall(lab, way):
    source, environment = lab.folder / "source", lab.folder / "venv"
    call(ROOT / "scripts/copy-source", source)
    call(sys.executable, "-m", "venv", "--without-pip", environment)
    lab.python = environment / "bin/python"
    (site_packages,) = environment.glob("lib/python*/site-packages")
    pip = (sys.executable, "-m", "pip", "--python", lab.python)
    if way == "wheel":  # by way of the source distribution, which must therefore be whole
        call(sys.executable, "-m", "build", "--outdir", lab.folder / "dist", source)
        call(*pip, "install", "--no-deps", *lab.folder.glob("dist/*.whl"))
    elif way == "git":
        git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")
        for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            call(*git, *command, cwd=source)
        call(*pip, "install", "--no-deps", f"git+file://{source}")
    else:
        call(*pip, "install", "--no-deps", "-e", source)

    # With none of the dependencies installed, which a worker does not need.
    assert lab.run(IS_ARMED, env={"FSPROF": "1"}) == "armed\n"
    assert lab.run(IS_ARMED) == lab.run(IS_ARMED, env={"FSPROF": "0"}) == "not imported\n"
    if way == "wheel":
        assert (site_packages / "forksafe_prof/py.typed").exists()
        (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
        trace_running_jobs(lab)

    call(*pip, "uninstall", "-y", "forksafe-prof")
    assert not list(site_packages.glob("*forksafe*"))
    assert lab.run(IS_ARMED, env={"FSPROF": "1"}) == "not imported\n"
    lab.python = sys.executable


def trace_running_jobs(lab):
    for method in METHODS:
        job = lab.start(POOL_JOB, method)
        workers = set(map(int, job.hear().split()))
        command = capture(lab)
        job.hear()
        await_everyone(lab)
        assert {span["pid"] for span in end_capture(lab, command).spans(name="work")} == workers
        job.finish()


def test_what_every_install_needs_has_no_upper_bound_and_nothing_of_nvidias():
    """Either would make pip replace a package of the job's."""
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [re.sub(r">=[\d.]+$", "", need) for need in needs] == [
        "click",
        "msgspec",
        "psutil",
        "pyzmq",
        "rich",
    ]


def test_a_build_that_lacks_the_compiler_or_the_headers_says_so(lab):
    source, environment = lab.folder / "source", lab.folder / "venv"
    call(ROOT / "scripts/copy-source", source)
    call(sys.executable, "-m", "venv", "--without-pip", environment)
    python = environment / "bin/python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", "setuptools>=77")

    def failure(*argv, **env):
        done = subprocess.run(
            [python, *argv, "build_ext"], cwd=source, env=env, capture_output=True, text=True
        )
        assert done.returncode and "Traceback" not in done.stderr and "scripts/build-wheels" in done.stderr
        return done.stderr

    assert "there is no C compiler here" in failure("setup.py", PATH=str(environment / "bin"))
    without_headers = """if True:
        import os, runpy, setuptools, distutils.sysconfig
        distutils.sysconfig.get_python_inc = lambda *args, **kwargs: os.getcwd()
        runpy.run_path("setup.py")
    """
    assert "C headers are missing" in failure("-c", without_headers, PATH=os.environ["PATH"])


@pytest.mark.parametrize("command", [["-m", "forksafe_prof"], ["-Bmforksafe_prof"], ["fsprof"]])
def test_the_pth_entry_never_arms_our_own_commands(lab, command):
    """A stand-in for click reports the state, before the command can disarm itself."""
    (lab.folder / "fsprof").write_text("from forksafe_prof._cli.main import main")
    (lab.folder / "click.py").write_text(
        "import forksafe_prof; print(forksafe_prof.status()['state']); exit()"
    )
    assert lab.spawn(lab.python, *command, "ps", env={"FSPROF": "1"}).finish().stdout == "off\n"
