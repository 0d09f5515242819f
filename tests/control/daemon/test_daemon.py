"""The daemon: finding it, losing it, and what it does with each kind of peer."""

import glob
import json
import os
import signal
import socket

import psutil
import pytest

from forksafe_prof._control.daemon.registry import Registry
from forksafe_prof._control.daemon.remote import listening_pid
from forksafe_prof._control.daemon.service import Peer, Service
from forksafe_prof._spool import messages
from tests import zmtp
from tests.programs import Puppet
from tests.support import wait_for

HELLO = {"worker": "1-1", "ppid": "1", "lineage": "1:1", "namespace": "0"}


def test_a_worker_finds_a_late_daemon_a_restarted_one_and_so_does_its_child(lab):
    puppet = Puppet(lab)
    first = lab.start_daemon()
    puppet("connected()")
    first.process.kill()
    puppet("connected(False)")
    first.finish(None)
    lab.start_daemon()
    puppet("connected()")
    child = max(puppet("child('connected(), tell(0), signal.pause()')"), int(puppet.running.hear()))
    assert set(lab.ps()) == {puppet.pid, child}
    assert puppet.problems() == {}


def test_a_death_is_noticed_although_a_child_lives_on(lab):
    puppet = Puppet(lab)
    child = max(puppet("child('tell(0), signal.pause()')"), int(puppet.running.hear()))
    assert set(lab.ps()) == {puppet.pid, child}
    os.kill(puppet.pid, signal.SIGKILL)
    os.waitid(os.P_PID, puppet.pid, os.WEXITED | os.WNOWAIT)  # a zombie now
    assert set(lab.ps()) == {child}


def stdout_of(process):
    try:
        return os.readlink(f"{process}/fd/1")
    except OSError:
        return None


def test_commands_that_start_at_once_end_up_with_one_daemon_which_is_never_armed(lab):
    puppet = Puppet(lab)
    commands = [lab.start_fsprof("ps", "--json", env={"FSPROF": 1}) for _ in range(4)]
    for command in commands:
        assert [worker["pid"] for worker in json.loads(command.finish().stdout)] == [puppet.pid]
    # A daemon that is slow to start must meet the lock before --stop frees it.
    log = os.path.realpath(lab.home / "daemon.log")
    wait_for(lambda: sum(stdout_of(process) == log for process in glob.glob("/proc/[0-9]*")) == 1)
    assert (lab.home / "daemon.log").read_text().count("is listening") == 1
    assert "already running" in lab.fsprof("daemon", code=4).stderr
    assert "stopped daemon" in lab.fsprof("daemon", "--stop").stderr
    assert "no daemon is running" in lab.fsprof("daemon", "--stop").stderr


def test_a_daemon_leaves_when_unused_or_when_its_socket_is_removed(lab):
    assert "unused" in lab.fsprof("daemon", "--idle-exit", "100ms").stderr
    daemon = lab.start_daemon()
    (lab.home / "daemon.sock").unlink()
    assert "was removed" in daemon.finish().stderr


def test_a_reused_pid_is_not_taken_for_the_worker_that_had_it(monkeypatch):
    registry = Registry()
    registry.register(b"route", os.getpid(), HELLO)
    registry.sweep()
    assert len(list(registry)) == 1
    monkeypatch.setattr(psutil._psplatform.Process, "create_time", lambda self, **how: 1.0)
    registry.sweep()
    assert list(registry) == []


def test_a_peer_of_another_user_is_refused_and_not_registered():
    sent = []
    service = Service("/nowhere", lambda route, data: sent.append(messages.decode(data)) or True, 0)
    service.handle(Peer(b"them", os.geteuid() + 1, os.getpid()), messages.encode("hello", HELLO), 0)
    service.handle(Peer(b"us", os.geteuid(), os.getpid()), messages.encode("status"), 0)
    assert sent[0][0] == "refused" and sent[1][1]["registered"] == ""


@pytest.mark.parametrize(
    "garbage",
    [
        b"GET / HTTP/1.1\r\n\r\n" * 10,
        zmtp.OPENING + b"\x02" + (1 << 40).to_bytes(8, "big"),
        zmtp.OPENING + zmtp.frame(b"FSPR\1\0\xff\xff\xff\xff") + zmtp.frame(b""),
        zmtp.OPENING + zmtp.frame(b"part", 1) + zmtp.frame(b"part"),
        zmtp.OPENING + zmtp.frame(messages.encode("hello", HELLO | {"lineage": "x"})),
        zmtp.OPENING + zmtp.frame(messages.encode("poll", {"timeout_ns": "1", "capture": "\0\ud800"})),
    ],
    ids=["not zmtp", "oversized", "bad fields", "parts", "bad hello", "bad poll"],
)
def test_garbage_costs_one_connection_and_never_the_daemon(lab, garbage):
    daemon, puppet = lab.start_daemon(), Puppet(lab)
    puppet("connected()")
    with socket.socket(socket.AF_UNIX) as peer:
        peer.connect(str(lab.home / "daemon.sock"))
        peer.sendall(garbage)
        if not garbage.startswith(zmtp.OPENING):
            peer.shutdown(socket.SHUT_WR)  # ZeroMQ takes it for the start of a long message in ZMTP 1
        answer = b""
        try:
            while b"refused" not in answer and (data := peer.recv(4096)):
                answer += data
        except ConnectionResetError:
            pass
        assert set(lab.ps()) == {puppet.pid}
    assert listening_pid(str(lab.home)) == daemon.pid


@pytest.mark.parametrize("garbage", [b"HTTP/1.1 400\r\n", zmtp.OPENING + b"\x02" + b"\xff" * 8])
def test_garbage_from_a_server_costs_the_connection_and_never_the_program(lab, garbage):
    lab.home.mkdir(0o700)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(lab.home / "daemon.sock"))
        server.listen()
        puppet = Puppet(lab)
        with server.accept()[0] as connection:
            connection.sendall(garbage)
            assert "dropped the connection" in wait_for(puppet.problems)["daemon"]
    lab.start_daemon()
    puppet("connected()")
    assert puppet.problems() == {}
    puppet.finish()
