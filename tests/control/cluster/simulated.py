"""Hosts that are only folders: each has an FSPROF_DIR of its own, and `--via` reaches it."""

import json
import shlex

# Before the agent it runs the host's own lines, if it has any.
LAUNCHER = """
root=$1 host=$2; shift 2
export FSPROF_DIR=$root/$host
if [ -e "$root/$host.sh" ]; then . "$root/$host.sh"; fi
exec "$@"
"""
JOB = """
    import sys, time, forksafe_prof.auto, forksafe_prof as fp
    fp.set_role(sys.argv[1])
    tell()
    was = "armed"
    while True:
        with fp.span("work", by=sys.argv[1]):
            time.sleep(0.01)
        fp.step()
        # Its state says "recording" sooner, before its role is in the spool.
        if (state := "recording" if fp.status()["collectors"] else "armed") != was:
            tell(was := state)
"""


class SimulatedHosts:
    def __init__(self, lab):
        self._lab = lab
        self._root = lab.home.parent
        (self._root / "launch").write_text(LAUNCHER)
        self._via = shlex.join(["sh", f"{self._root}/launch", str(self._root), "{host}"])

    def home(self, host):
        return self._root / host

    def env(self, host):
        return {"FSPROF_DIR": self.home(host)}

    def start(self, host, role=None, code=JOB, env=None):
        job = self._lab.start(code, role or f"on {host}", env=self.env(host) | (env or {}))
        job.hear()
        return job

    def before_agent(self, host, lines):
        (self._root / f"{host}.sh").write_text(lines)

    def flags(self, hosts):
        return "--via", self._via, "--hosts", hosts, "--remote-fsprof", f"{self._lab.python} -m forksafe_prof"

    def json(self, command, hosts, *args, code=0):
        return json.loads(self._lab.fsprof(command, *self.flags(hosts), "--json", *args, code=code).stdout)

    def spools(self, host):
        return sorted(self._root.glob(f"{host}/spools/*"))

    def close(self):
        for log in self._root.glob("*/daemon.log"):
            self._lab.fsprof("daemon", "--stop", env={"FSPROF_DIR": log.parent}, code=None)
