"""The command line that starts `fsprof agent` on a host. Nothing of a request is ever part of it."""

import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from typing import Protocol

from forksafe_prof._base.errors import FsprofError, UsageError
from forksafe_prof._base.units import SECOND_NS, format_duration
from forksafe_prof._control.cluster import hostlist

HOST = "{host}"
# The only SLURM_ and SRUN_ variables that srun inherits. The others describe the allocation that this command
# runs in, and srun would wrongly apply them to the job that was asked for.
_SLURM_KEEPS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


class Launcher(Protocol):
    def command(self, host: str, agent: list[str]) -> list[str]: ...

    def environment(self) -> dict[str, str] | None: ...


class Ssh:
    def command(self, host: str, agent: list[str]) -> list[str]:
        # ssh passes on no variables, and the job was most likely started with the same FSPROF_DIR.
        directory = os.environ.get("FSPROF_DIR")
        words = [f"FSPROF_DIR={os.path.abspath(directory)}"] if directory else []
        line = " ".join(map(_quote, ["env", *words, *agent] if words else agent))
        return ["ssh", "-T", "-o", "BatchMode=yes", "--", host, line]

    def environment(self) -> None:
        return None


@dataclass(frozen=True)
class Srun:
    job: str

    def command(self, host: str, agent: list[str]) -> list[str]:
        flags = ["--overlap", "--nodes=1", "--ntasks=1", "--mpi=none", "--export=ALL", "--job-name=fsprof"]
        return ["srun", f"--jobid={self.job}", f"--nodelist={host}", *flags, "--quiet", *agent]

    def environment(self) -> dict[str, str]:
        theirs = ("SLURM_", "SRUN_")
        return {k: v for k, v in os.environ.items() if k in _SLURM_KEEPS or not k.startswith(theirs)}


@dataclass(frozen=True)
class Via:
    words: list[str]

    def command(self, host: str, agent: list[str]) -> list[str]:
        return [*(word.replace(HOST, host) for word in self.words), *agent]

    def environment(self) -> None:
        return None


def _quote(word: str) -> str:
    """Quotes a word for the host's login shell, but leaves a leading `~/` for that shell to expand."""
    return "~/" + shlex.quote(word[2:]) if word.startswith("~/") else shlex.quote(word)


def split_command(text: str, option: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"{option} {text!r} cannot be split into words: {str(error).lower()}") from None
    if not words or words[0].startswith("-"):
        raise UsageError(f"{option} {text!r} does not begin with a program")
    return words


def require(program: str, purpose: str) -> None:
    if HOST not in program and not shutil.which(program):
        raise UsageError(f"{purpose} needs the program {program!r}, which is not on the PATH")


def find_slurm_job(given: str, timeout_ns: int) -> tuple[str, list[str]]:
    """The job's id as its processes see it in SLURM_JOB_ID, and its nodes.

    For a task of a job array, that id is not the one that users give, such as 1234_5.
    """
    if not given[:1].isdecimal() or not given.replace("_", "", 1).replace("+", "", 1).isdecimal():
        raise UsageError(f"--slurm-job {given!r} is not a job id such as 1234 or 1234_5")
    require("squeue", "--slurm-job")
    try:
        done = subprocess.run(
            ["squeue", "--noheader", "--states=all", f"--jobs={given}", "--format=%A|%i|%T|%N"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_ns / SECOND_NS,
            env={name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")},
        )
    except subprocess.TimeoutExpired:
        raise FsprofError(f"squeue did not answer within {format_duration(timeout_ns)}") from None
    rows = [row for line in done.stdout.splitlines() if len(row := line.strip().split("|")) == 4]
    if done.returncode or not rows:
        raise FsprofError(
            f"cannot find Slurm job {given}: {done.stderr.strip() or 'squeue does not list it'}"
        )
    exact = [row for row in rows if given in row[:2]] or rows
    if len(exact) > 1:
        some = ", ".join(row[1] for row in exact[:8])
        raise UsageError(f"Slurm job {given} is several jobs; name one of them: {some}")
    job, _, state, nodes = exact[0]
    if state != "RUNNING":
        raise FsprofError(f"Slurm job {given} is not running: it is {state}")
    return job, hostlist.parse([nodes])
