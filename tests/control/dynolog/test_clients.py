"""Kineto's datagram socket, and the commands that reach its clients."""

import contextlib
import json
import os
import re
import socket
import struct
from dataclasses import asdict
from itertools import count
from types import SimpleNamespace

import pytest

from forksafe_prof._control.dynolog.capture import listing, orders
from forksafe_prof._control.dynolog.protocol import datagrams
from forksafe_prof._control.dynolog.server.clients import ClientRegistry
from forksafe_prof._control.local.capturing import Request
from forksafe_prof._native import core
from forksafe_prof._spool.selection import Selection
from tests.control.dynolog.peers import (
    CLIENT,
    CLIENT_TRACE,
    WINDOW_MS,
    Dyno,
    datagram,
    poll,
    start_pool,
    unshared,
)
from tests.programs import Puppet, capture
from tests.support import HANG_S, wait_for
from tests.windows import SAMPLE, await_records, run_out

NOTHING = datagram(b"req", b"")
CONTEXT = datagram(b"ctxt", struct.pack("=iiq", 0, 1234, 7))


@pytest.fixture
def bind():
    with contextlib.ExitStack() as stack:

        def bind(path):
            endpoint = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            endpoint.settimeout(HANG_S)
            endpoint.bind(str(path))
            return endpoint

        yield bind


def start_client(lab, trace=CLIENT_TRACE, env=None):
    client = lab.start(CLIENT, trace, env=env)
    client.hear()
    return client


def config_heard(client):
    return dict(word.split("=") for word in client.hear().split())


def test_a_poll_gets_one_reply_and_garbage_none_and_the_kernel_says_who_polled(lab, dyno, bind):
    own, daemon = bind(dyno.sockets / "own"), str(dyno.sockets / "dynolog")
    lying = datagram(b"req", struct.pack("=iiqi", 3, 2**30, 0, 1))
    for data in (
        b"",
        b"x" * 39,
        datagram(b"what", bytes(20)),
        poll([]),
        lying,
        poll([1])[:-1],
        bytes(150_000),
    ):
        own.sendto(data, daemon)
    own.sendto(poll([1, 2], job=7), daemon)
    own.sendto(CONTEXT, daemon)
    assert [own.recv(999), own.recv(999)] == [NOTHING, datagram(b"ctxt", struct.pack("=i", 1))]
    (listed,) = lab.ps().values()
    assert (listed["pid"], listed["job"], listed["role"]) == (os.getpid(), "7", "kineto client")
    assert dyno.gputrace("t.json", job=7, pids=[2], limit=0)["processesMatched"] == []


def test_clients_that_never_read_or_have_gone_cost_no_other_its_reply(lab, dyno, bind):
    own, daemon = bind(dyno.sockets / "own"), str(dyno.sockets / "dynolog")
    for number in range(60):
        deaf = bind(dyno.sockets / f"deaf{number}")
        for _ in range(12):
            deaf.sendto(poll([1]), daemon)
        if number % 10 == 0:
            deaf.close()
    own.sendto(poll([1]), daemon)
    assert own.recv(999) == NOTHING


def test_a_client_that_would_abort_on_our_address_gets_no_reply(lab, dyno, bind):
    (lab.home.parent / "alias").symlink_to(dyno.sockets)
    stranger, own = bind(lab.home.parent / "alias/stranger"), bind(dyno.sockets / "own")
    for endpoint in (stranger, own):
        endpoint.sendto(poll([1]), str(dyno.sockets / "dynolog"))
    assert own.recv(999) == NOTHING and "is not spelt as the daemon's" in dyno.daemon.stderr
    stranger.setblocking(False)
    with pytest.raises(BlockingIOError):
        stranger.recv(999)


def test_a_client_of_another_user_is_answered_and_not_registered(lab, bind, monkeypatch):
    folder, said = lab.home.parent, []
    with datagrams.bound(bytes(folder / "dynolog")) as endpoint:
        clients, own = ClientRegistry(endpoint, said.append), bind(folder / "own")
        own.sendto(poll([os.getpid()]), str(folder / "dynolog"))
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
            clients.serve(core.now_ns())
        assert own.recv(999) == NOTHING
    assert clients.targets() == [] and f"uid {os.getuid()} cannot be traced" in said[0]


def test_an_order_waits_while_one_that_was_given_up_has_yet_to_start(lab, bind):
    folder, now_ns = lab.home.parent, core.now_ns()
    with datagrams.bound(bytes(folder / "dynolog")) as endpoint:
        clients, own = ClientRegistry(endpoint, pytest.fail), bind(folder / "own")

        def fetch(after_s):
            own.sendto(poll([1]), str(folder / "dynolog"))
            clients.serve(now_ns + after_s * 10**9)
            return own.recv(999)[40:].decode()

        order = {"pids": str(os.getpid()), "folder": "/f", "text": "", "timed": "1", "warmup_ns": "0"}
        order["start_ns"] = str(now_ns + 10 * 10**9)
        assert fetch(0) == ""
        clients.place_order(0, order, now_ns)
        assert "PROFILE_START_TIME=1" in fetch(1)
        clients.withdraw_orders(0)
        clients.place_order(0, order, now_ns)
        assert fetch(9) == ""
        assert fetch(11).endswith("PROFILE_START_TIME=0\n")  # late, and not refused
        clients.withdraw_orders(0)
        assert fetch(20) == fetch(21) == ""
        clients.place_order(0, order | {"start_ns": "0"}, now_ns + 21 * 10**9)
        assert "PROFILE_START_TIME=1" in fetch(22)  # a start of the daemon's choosing leaves it time to poll


def test_the_defaults_are_dynologs_port_and_abstract_socket(lab):
    isolated = unshared("--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-")
    program = lab.script(f"""
        import socket, subprocess, sys
        daemon = subprocess.Popen(
            [sys.executable, "-m", "forksafe_prof", "daemon", "--dynolog"], stderr=subprocess.PIPE
        )
        tell(daemon.stderr.readline().decode().strip())
        own = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        own.bind("\\0dynoconfigclient1\\0")
        own.sendto({poll([1])}, "\\0dynolog\\0")
        tell(own.recvfrom(999))
        socket.create_connection(("localhost", 1778))
        daemon.terminate(), daemon.wait()
    """)
    said = lab.spawn(*isolated, lab.python, program, env={"KINETO_IPC_SOCKET_DIR": ""}).finish().stdout
    assert "port 1778" in said and "@dynolog" in said and str((NOTHING, b"\0dynolog\0")) in said


def test_trace_merges_clients_with_workers_and_names_those_that_give_nothing(lab, perfetto):
    Dyno(lab, hurried=True)
    workers = start_pool(lab, 1)
    *good, damaged, dying = [start_client(lab, text) for text in (CLIENT_TRACE, CLIENT_TRACE, "{cut", "")]
    armed = start_client(lab, env={"FSPROF": 1})
    roles = {pid: worker["role"] for pid, worker in lab.ps().items()}
    assert {pid for pid in roles if roles[pid] == "kineto client"} == {c.pid for c in (*good, damaged, dying)}
    flags = ("-d", f"{WINDOW_MS}ms", "--record-shapes", "--pid", os.getpid(), "-o", "t.json", "--json")
    command = lab.start_fsprof("trace", *flags)
    await_records(lab.home, [armed.pid], SAMPLE)
    run_out(await_records(lab.home, workers))
    result = json.loads(command.finish(3).stdout)
    trace = lab.trace("t.json")
    outcomes = dict.fromkeys([*workers, armed.pid, *(client.pid for client in good)], "traced")
    outcomes |= {damaged.pid: "failed", dying.pid: "exited", os.getpid(): "skipped"}
    for listed in (result["processes"], trace.data["fsprof"]["processes"]):
        assert sorted((p["pid"], p["outcome"]) for p in listed) == sorted(outcomes.items())
    for client in good:
        config = config_heard(client)
        assert config["ACTIVITIES_DURATION_MSECS"] == str(WINDOW_MS)
        assert config["PROFILE_REPORT_INPUT_SHAPES"] == "True"
        (op,) = trace.find(name="aten::mm", pid=client.pid)
        op_ns = trace.data["baseTimeNanoseconds"] + round(1000 * op["ts"])
        assert op_ns == int(config["began_ns"]) + 20 * 10**6
        assert trace.data["baseTimeNanoseconds"] // 10**6 >= int(config["PROFILE_START_TIME"]) - 1
    assert len(trace.find(name="aten::mm")) == len({kernel["pid"] for kernel in trace.find(name="gemm")}) == 2
    assert trace.spans(name="work", pid=workers[1]) and perfetto.errors(trace.path) == []


def test_clients_alone_are_traced_by_steps_into_a_file_each(lab, dyno):
    chosen, _ = start_client(lab), start_client(lab)
    lab.fsprof("trace", "--steps", 4, "--pid", chosen.pid, "--per-process", "-o", "t.json.gz")
    assert config_heard(chosen)["ACTIVITIES_ITERATIONS"] == "4"
    (path,) = lab.folder.glob("t*.json.gz")
    assert path.name == f"t_{chosen.pid}.json.gz" and lab.trace(path).find(name="aten::mm", pid=chosen.pid)
    assert not list(lab.folder.glob("*/staging-*"))


def test_dyno_reaches_a_client_with_checked_keys_only_and_an_armed_one_is_traced_once(lab, dyno):
    plain, armed = start_client(lab), start_client(lab, env={"FSPROF": 1})
    lab.ps()
    lines = ("PROFILE_START_ITERATION=0", "ACTIVITIES_ITERATIONS=1", "EVENTS_LOG_FILE=/etc/x")
    reply = dyno.gputrace("t.json", *lines, pids=[plain.pid], on=["PROFILE_WITH_FLOPS"])
    assert len(reply["notes"]) == 1 and reply["notes"][0].startswith("line 4: EVENTS_LOG_FILE is not a key")
    config = config_heard(plain)
    assert config["PROFILE_WITH_FLOPS"] == "True" and "EVENTS_LOG_FILE" not in config
    (path,) = dyno.wait_for_files("t.json", [plain.pid])
    assert "aten::mm" in (lab.folder / path).read_text()
    assert dyno.gputrace("t.json", pids=[armed.pid])["processesMatched"] == [armed.pid]
    run_out(await_records(lab.home, [armed.pid], SAMPLE))
    (path,) = dyno.wait_for_files("t.json", [armed.pid])
    assert lab.trace(path).samples()
    armed.process.terminate()
    assert armed.finish(None).stdout == ""


def test_a_client_is_busy_for_a_second_command_until_the_first_has_gone(lab, dyno, bind):
    own, daemon = bind(dyno.sockets / "own"), str(dyno.sockets / "dynolog")

    def fetch(mask=3):
        own.sendto(poll([1], mask=mask), daemon)
        return own.recv(9999)[40:]

    def run(*args, code=0):
        """Polling meanwhile, since a client that falls silent is called unresponsive."""
        command = lab.start_fsprof(*args)
        wait_for(lambda: fetch() or command.process.poll() is not None)
        assert command.process.poll() is not None, "a second order was handed out"
        return command.finish(code).stdout

    def state():
        (listed,) = json.loads(run("ps", "--json"))
        return listed["state"]

    fetch()
    first = lab.start_fsprof("trace", "--steps", 1)
    wait_for(lambda: not fetch(mask=1) and list(lab.folder.glob("*/staging-*")))
    assert b"ACTIVITIES_ITERATIONS=1" in wait_for(fetch) and fetch() == b""
    assert state() == "recording"
    assert "busy" in run("trace", "--steps", 1, code=1)
    first.process.terminate()
    assert "Kineto cannot end a trace early" in first.finish(1).stdout
    assert fetch() == b"" and state() == "armed"
    assert len(list(lab.folder.glob("*/staging-*"))) == 1  # Kineto has yet to write there


def test_a_command_that_is_ended_before_any_client_has_heard_leaves_no_folder(lab, dyno, bind):
    own = bind(dyno.sockets / "own")
    own.sendto(poll([1]), str(dyno.sockets / "dynolog"))
    own.recv(999)
    command = lab.start_fsprof("trace")
    wait_for(lambda: list(lab.folder.glob("*/staging-*")))
    command.process.terminate()
    command.finish(1)
    assert not list(lab.folder.glob("*/staging-*"))


def test_a_client_that_traces_across_a_restart_of_the_daemon_is_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(orders, "_BUSY_NS", 0)
    before = listing.KinetoClient(os.getpid(), 0, core.now_ns(), False, False, False, 0)
    after = asdict(before) | {"since_ns": core.now_ns(), "is_tracing": True}  # and no word of an order
    file, looks = tmp_path / f"{before.pid}_{before.pid}.json", count()

    def call(kind, fields=None):
        if kind == "kineto-list" and next(looks):
            file.touch()
        return {"pids": str(before.pid), "start_ns": "0", "clients": json.dumps([after]), "unheard": ""}

    request = Request(Selection(), {}, "t.json", 10**9)
    with orders.ordering(SimpleNamespace(call=call), [before], request, {}, str(tmp_path)) as order:
        (client_result,) = order.wait(lambda: False)
    assert (client_result.outcome, list(tmp_path.iterdir())) == ("traced", [file])


def test_trace_takes_a_kineto_config_file_and_flags_beat_it(lab):
    lab.start_daemon()
    pids = start_pool(lab, 1)
    text = "# Windows\r\nACTIVITIES_LOG_FILE = k.json\r\nACTIVITIES_DURATION_MSECS=700000\r\nPROFILE_MEMORY=y"
    (lab.folder / "k.conf").write_bytes(text.encode("utf-8-sig"))
    command = lab.start_fsprof("trace", "--kineto-config", "k.conf")
    run_out(await_records(lab.home, pids), asked_s=700)
    assert "Note: PROFILE_MEMORY is not used" in command.finish().stdout
    for pid in pids:
        assert "ops" in lab.trace(f"k_{pid}.json").processes[pid]["collectors"]
    command = capture(lab, "--kineto-config", "k.conf", "--no-ops", output="one.json")
    run_out(await_records(lab.home, pids))
    command.finish()
    trace = lab.trace("one.json")
    assert set(trace.processes) == set(pids)
    assert "ops" not in trace.processes[pids[0]]["collectors"]
    (lab.folder / "k.conf").write_text("\nPROFILE_WITH_STACK=on\n")
    said = lab.fsprof("trace", "--kineto-config", "k.conf", code=2).stderr
    assert "k.conf: line 2: PROFILE_WITH_STACK: 'on' is not true or false" in said


def test_an_ordinary_trace_and_its_daemon_load_none_of_this(lab):
    def modules_in(log):
        return set(re.findall(r"^import 'forksafe_prof\._control\.(\w+)", log, re.MULTILINE))

    def trace(*flags):
        command = lab.start_fsprof("trace", "-d", f"{WINDOW_MS}ms", *flags, env={"PYTHONVERBOSE": 1})
        run_out(await_records(lab.home, [puppet.pid], SAMPLE))
        return modules_in(command.finish().stderr)

    puppet = Puppet(lab)
    for _ in ("it starts the daemon", "it finds the daemon running"):
        assert trace() == {"daemon", "local", "cluster"}
    assert modules_in((lab.home / "daemon.log").read_text()) == {"daemon"}
    (lab.folder / "k.conf").write_text(f"ACTIVITIES_DURATION_MSECS={WINDOW_MS}")
    assert "dynolog" in trace("--kineto-config", "k.conf")
    puppet.finish()


def test_doctor_warns_of_the_variable_here_and_in_workers(lab):
    puppet = Puppet(lab, env={"KINETO_USE_DAEMON": 1})
    checks = json.loads(lab.fsprof("doctor", "--json", env={"KINETO_USE_DAEMON": 0}).stdout)["checks"]
    here, there = (c["message"] for c in checks if (c["name"], c["status"]) == ("kineto", "warning"))
    assert "is set here" in here and "sys.exit" in here and f"in worker {puppet.pid}" in there
