"""The real gunicorn and uvloop, which fork and run the hooks in ways of their own."""

import os
import signal
import socket

import pytest

from tests.support import HANG_S, require, wait_for

APPLICATION = """\
import os
import forksafe_prof.auto

def application(environ, start_response):
    with forksafe_prof.span("request"):
        start_response("200 OK", [])
        return [f"{os.getpid()} {forksafe_prof.status()['state']}".encode()]
"""


def request(folder):
    # Through the folder's descriptor, since a socket's path is limited.
    fd = os.open(folder, os.O_PATH)
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as reply:
            connection.settimeout(HANG_S)
            connection.connect(f"/proc/self/fd/{fd}/web.sock")
            connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            pid, state = reply.read().decode().split()[-2:]
    finally:
        os.close(fd)
    return int(pid), state


@pytest.mark.parametrize("worker_class", ["sync", "gevent"])
def test_gunicorn_workers_forked_from_a_preloaded_master_are_traced(lab, worker_class):
    """The worker is replaced during the capture, so one joins it and one is born into it."""
    require("gunicorn")
    if worker_class == "gevent":
        require("gevent")
    (lab.folder / "web.py").write_text(APPLICATION)
    lab.start_daemon()
    master = lab.spawn(
        *(lab.python, "-m", "gunicorn", "web:application", "--preload"),
        *("--bind", "unix:web.sock", "--worker-class", worker_class),
        env={"HOME": lab.folder, "XDG_RUNTIME_DIR": lab.folder},
    )
    wait_for(lambda: "Booting worker" in master.stderr)
    first, state = request(lab.folder)
    assert state == "armed"
    capture = lab.start_fsprof("trace", "--pid", master.pid, "-d", "10m", "-o", "t.json")
    wait_for(lambda: request(lab.folder) == (first, "recording"))
    wait_for(lambda: list(lab.home.glob(f"spools/*/{master.pid}-*.seg")))
    os.kill(first, signal.SIGKILL)
    wait_for(lambda: master.stderr.count("Booting worker") == 2)
    second, state = request(lab.folder)
    assert state == "recording"
    capture.process.terminate()
    capture.finish()
    master.process.send_signal(signal.SIGTERM)
    assert "Traceback" not in master.finish().stderr

    trace = lab.trace("t.json")
    outcomes = {pid: process["outcome"] for pid, process in trace.processes.items()}
    assert outcomes == {master.pid: "traced", first: "exited", second: "traced"}
    assert {span["pid"] for span in trace.spans(name="request")} == {first, second}
    roles = {pid: process["role"] for pid, process in trace.processes.items()}
    assert roles == {master.pid: "launcher", first: "gunicorn worker 1", second: "gunicorn worker 2"}


def test_a_gunicorn_worker_that_the_application_arms_is_named_and_its_child_is_not(lab):
    require("gunicorn")
    (lab.folder / "web.py").write_text(
        "import os, forksafe_prof.auto\n"
        "if pid := os.fork(): os.waitpid(pid, 0)\n"
        "print(forksafe_prof.status()['role'], flush=True)\n"
        "if not pid: os._exit(0)\n"
        "def application(environ, start_response): ...\n"
    )
    master = lab.spawn(
        *(lab.python, "-m", "gunicorn", "web:application", "--bind", "unix:web.sock"),
        env={"HOME": lab.folder, "XDG_RUNTIME_DIR": lab.folder},
    )
    assert [master.hear(), master.hear()] == ["forked child", "gunicorn worker 1"]


@pytest.mark.parametrize("options", ["", "preexec_fn=lambda: None"])
def test_under_uvloop_a_subprocess_leaves_no_phantom_worker(lab, options):
    """uvloop runs Python's hooks itself, around libuv's fork. A Python child is one worker, not two."""
    require("uvloop")
    lab.start_daemon()
    out = lab.run(f"""
        import asyncio, os, sys, uvloop, forksafe_prof as fp, probes

        async def run(*argv):
            process = await asyncio.create_subprocess_exec(*argv, {options})
            assert await process.wait() == 0
            return process.pid

        async def main():
            await asyncio.gather(*(run("true") for _ in range(10)))
            tell(os.getpid(), await run(sys.executable, "-c", "import probes; probes.mark('child')"))

        with fp.trace("t.json"):
            wait_for(probes.connected)
            uvloop.run(main())
            probes.await_callbacks(probes.SAMPLER)
    """)
    trace, pids = lab.trace("t.json"), list(map(int, out.split()))
    assert sorted(trace.processes) == sorted(pids)
    assert [span["pid"] for span in trace.spans(name="child")] == pids[1:]
