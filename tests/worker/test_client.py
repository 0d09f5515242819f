"""The monitor's side of the daemon's connection, against a server that the test plays."""

import contextlib
import random
import select
import socket

import pytest

from forksafe_prof._spool import messages
from tests import zmtp
from tests.programs import Puppet
from tests.spool.test_parsers import mangle
from tests.support import HANG_S


@pytest.fixture
def server(lab):
    lab.home.mkdir(0o700)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(lab.home / "daemon.sock"))
        listener.listen()
        listener.settimeout(HANG_S)
        yield listener


def look(number, **fields):
    return zmtp.frame(messages.encode("look", {"round": str(number), "capture": "", **fields}))


@contextlib.contextmanager
def accepted(server):
    with server.accept()[0] as connection, connection.makefile("rb") as file:
        connection.settimeout(HANG_S)
        decoded = map(messages.decode, zmtp.messages(file))
        yield connection, (fields for kind, fields in decoded if kind == "report")


def test_orders_survive_any_split_and_are_answered_in_order(lab, server):
    puppet, dice = Puppet(lab), random.Random(3)
    stream = zmtp.OPENING + b"".join(look(n, padding="x" * dice.choice([0, 190, 3000])) for n in range(100))
    with accepted(server) as (connection, reports):
        while stream:
            size = dice.choice([1, 2, 7, 100, 5000])
            connection.sendall(stream[:size])
            stream = stream[size:]
        assert [next(reports)["round"] for _ in range(100)] == list(map(str, range(100)))
    puppet.finish()


def test_an_answer_that_is_larger_than_the_sockets_buffer_arrives_whole(lab, server):
    program = lab.start("""
        import threading, forksafe_prof.auto
        never, ready = threading.Lock(), threading.Semaphore(0)
        never.acquire()
        for number in range(30):
            source = "def descend(n): descend(n - 1) if n else (ready.release(), never.acquire())"
            exec(compile(source, f"{number}" + "x" * 300, "exec"), space := {"never": never, "ready": ready})
            threading.Thread(target=space["descend"], args=(40,), daemon=True).start()
            ready.acquire()
        tell(), hear()
    """)
    program.hear()
    with accepted(server) as (connection, reports):
        connection.sendall(zmtp.OPENING + look(1, ask="stacks") + look(2))
        assert len(next(reports)["answer.threads"]) > connection.getsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF
        )
        assert next(reports)["round"] == "2"


def test_mangled_orders_cost_the_connection_at_most(lab, server):
    program = lab.start("""
        import forksafe_prof as fp
        while hear():
            fp.stop(), tell(), hear(), fp.start()
        tell(*{problem["name"] for problem in fp.status()["problems"]} - {"daemon"})
    """)
    dice, answered = random.Random(4), set()
    for _ in range(150):
        program.tell(), program.hear()
        while select.select([server], [], [], 0)[0]:  # it had connected again before the stop
            server.accept()[0].close()
        program.tell()
        with accepted(server) as (connection, reports):
            connection.sendall(mangle(dice, zmtp.OPENING + look(1) + look(2, ask="stacks")))
            connection.shutdown(socket.SHUT_WR)
            with contextlib.suppress(ConnectionResetError, messages.FormatError):
                answered.add(len(list(reports)))
    assert {0, 2} <= answered
    done = program.finish()
    assert (done.stdout, done.stderr) == ("\n", "")
