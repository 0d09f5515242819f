"""`fsprof ps` selects as `fsprof trace` does."""

import json
import os
import signal

from tests.control.cluster.simulated import SimulatedHosts
from tests.programs import Puppet


def test_ps_selects_by_family_job_and_role(lab):
    trainer, other = Puppet(lab, {"FSPROF_JOB": "a"}), Puppet(lab, {"FSPROF_JOB": "b"})
    loader = trainer("child('fp.set_role(\"loader 0\"), tell(0), signal.pause()')")
    loader = max(loader, int(trainer.running.hear()))
    os.kill(other.pid, signal.SIGSTOP)  # so that it never reaches the daemon

    def listed(*flags):
        return {worker["pid"] for worker in json.loads(lab.fsprof("ps", "--json", *flags).stdout)}

    assert listed("--pid", trainer.pid) == {trainer.pid, loader}
    assert listed("--job", "b") == listed("--pid", other.pid) == {other.pid}
    assert listed("--role", "load*", "--job", "a") == {loader}
    assert listed("--role", "load*", "--job", "b") == set()
    said = lab.fsprof("ps", "--job", "typo").stderr
    assert "matches --job typo" in said and f"{trainer.pid}  job a" in said


def test_ps_selects_on_other_hosts(lab):
    hosts = SimulatedHosts(lab)
    try:
        loader, trainer, _ = hosts.start("a", "loader"), hosts.start("a", "trainer"), hosts.start("b")
        assert [worker["pid"] for worker in hosts.json("ps", "a,b", "--role", "load*")] == [loader.pid]
        assert [worker["pid"] for worker in hosts.json("ps", "a", "--pid", trainer.pid)] == [trainer.pid]
        assert "on one host" in lab.fsprof("ps", *hosts.flags("a,b"), "--pid", 1, code=2).stderr
    finally:
        hosts.close()
