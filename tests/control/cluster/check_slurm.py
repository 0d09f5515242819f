"""A real Slurm on test hosts. It runs only when named: pytest tests/control/cluster/check_slurm.py

Needs root, PyTorch, and Debian's slurmctld, slurmd, slurm-client and munge, whose services need not run.
"""

import json
import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from tests.control.cluster.network import HEAD, Network, require
from tests.control.cluster.simulated import JOB
from tests.support import ROOT, wait_for

SETTINGS = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket=/run/munge.sock
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/run/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
NodeName=node[1-3] CPUs=2 RealMemory=200
PartitionName=all Nodes=ALL Default=YES
"""
SERVICE = """
set -e
mount -t tmpfs none /sys/fs/cgroup
mkdir /run/slurmd /run/slurmctld
munged --force --key-file=munge.key --socket=/run/munge.sock --pid-file=/run/munge.pid \
    --log-file=/run/munge.log --seed-file=/run/munge.seed
exec "$1" -D
"""
TORCHRUN = "-m torch.distributed.run --nnodes 3 --node-rank $SLURM_NODEID --master-addr node1"


@pytest.fixture
def slurm(lab):
    require("slurmctld", "slurmd", "srun", "munged", "ip", "gcc")
    lab.hang_s = 120
    (lab.folder / "slurm.conf").write_text(SETTINGS)
    (lab.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused; the real ones are hidden
    (lab.folder / "munge.key").write_bytes(os.urandom(128))
    (lab.folder / "munge.key").chmod(0o600)
    lab.env["SLURM_CONF"] = str(lab.folder / "slurm.conf")
    lab.env["PATH"] = f"{Path(lab.python).parent}:/usr/sbin:/usr/bin:/bin"
    network = Network(lab, {"node1": 0, "node2": 7, "node3": 0})
    for host, service in {HEAD: "slurmctld", **dict.fromkeys(network.hosts, "slurmd")}.items():
        running = network.spawn(host, "sh", "-c", SERVICE, "-", service)
        wait_for(lambda r=running: re.search("primary controller|started on", r.stderr) or r.process.poll())
        assert running.process.poll() is None, running.stderr
    wait_for(lambda: run(network, "sinfo", "--noheader", "--format=%D %t") == "3 idle")
    return network


def run(network, *argv, code=0):
    return network.spawn(HEAD, *argv).finish(code).stdout.strip()


def submit(lab, network, role, tasks, *flags, env=""):
    """Returns the job's id once that many tasks are armed."""
    line = f"{env} srun --output={role}.%j.%t.log python {lab.script(JOB)} {role}"
    job = run(network, "sbatch", "--parsable", *flags, "--wrap", line)
    wait_for(lambda: sum(bool(log.read_text()) for log in lab.folder.glob(f"{role}.*.log")) == tasks, 120)
    return job


def test_only_that_job_is_listed_and_traced_on_nodes_that_are_full(lab, slurm):
    # A job id of the user's own must not hide it, nor let in a neighbour that has the same.
    ours = submit(lab, slurm, "ours", 3, "--nodes=3", "--ntasks=3", env="FSPROF_JOB=same")
    array = submit(lab, slurm, "array", 3, "--array=1-3", env="FSPROF_JOB=same")
    listed = json.loads(slurm.fsprof("ps", "--slurm-job", ours, "--json").stdout)
    assert [(worker["host"], worker["role"]) for worker in listed] == [(host, "ours") for host in slurm.hosts]
    (task,) = json.loads(slurm.fsprof("stacks", "--slurm-job", f"{array}_2", "--json").stdout)["workers"]
    assert task["role"] == "array"

    slurm.fsprof("trace", "--slurm-job", ours, "-d", "1s", "-o", "t.json")
    trace = lab.trace("t.json")
    assert [(p["host"], p["role"]) for p in trace.processes.values()] == [
        (host, "ours") for host in slurm.hosts
    ]
    assert all(trace.spans(name="work", pid=pid) for pid in trace.processes)
    assert run(slurm, "squeue", "--noheader", f"--jobs={ours}", "--format=%T") == "RUNNING"

    def recordings():
        return [log.read_text().count("recording") for log in lab.folder.glob("ours.*.log")]

    before = recordings()
    command = slurm.spawn(
        HEAD, "fsprof", "trace", "--slurm-job", ours, "-d", "1h", "-o", "long.json", "--json"
    )
    wait_for(lambda: recordings() == [count + 1 for count in before], 120)
    psutil.Process(command.pid).children()[0].send_signal(signal.SIGINT)
    assert len(json.loads(command.finish().stdout)["processes"]) == 3

    waiting = run(slurm, "sbatch", "--parsable", "--wrap", "true")
    assert "it is PENDING" in slurm.fsprof("ps", "--slurm-job", waiting, code=1).stderr
    assert "cannot find Slurm job 999" in slurm.fsprof("ps", "--slurm-job", "999", code=1).stderr
    assert "does not run on head" in slurm.fsprof("ps", "--slurm-job", ours, "--hosts", HEAD, code=2).stderr
    missing = slurm.fsprof("ps", "--slurm-job", ours, "--remote-fsprof", "no-such", code=1)
    assert "name it with --remote-fsprof" in missing.stderr


def test_torchruns_separate_traces_merge_and_the_straggler_is_blamed(lab, torch, slurm):
    lab.env["GLOO_SOCKET_IFNAME"] = "eth0"
    train = f"exec python {TORCHRUN} {ROOT}/examples/ddp_straggler.py --seconds 20"
    capture = ("fsprof", "run", "--ops", "-o", "trace_{host}_{rank}.json", "--")
    run(slurm, "srun", "--nodes=3", "--ntasks=3", *capture, "sh", "-c", train)
    slurm.fsprof("merge", *(f"trace_node{rank + 1}_{rank}.json" for rank in range(3)), "-o", "all.json")
    findings = json.loads(slurm.fsprof("report", "all.json", "--json").stdout)["findings"]
    assert any("rank 1 on node2" in each["title"].lower() and "read_shard" in str(each) for each in findings)
