"""What a sampled thread is doing, and whose CPU time that is."""

import json

import pytest

from forksafe_prof._spool import layout
from tests.support import FREE_THREADED
from tests.worker.collectors.sampled import ONE_CORE, WORK, Job, median, preloading, running_share

# Each thread is named for its wait, and waits for ever. The program tells what should be found.
WAITERS = """
    import json, multiprocessing, select, socket, subprocess, threading, time
    expected = {}
    def start(name, wait, subject, call, *args):
        expected[name] = [wait, subject]
        threading.Thread(target=call, args=args, name=name, daemon=True).start()
    def polled(poller, fd):
        poller.register(fd, select.POLLIN)
        return poller.poll
    def inode(fd): return _os.fstat(fd).st_ino
    def semaphore_inode():
        (row,) = (row for row in open("/proc/self/maps") if "/dev/shm/sem." in row)
        return row.split()[4]

    pipe, _ = _os.pipe()
    _os.mkfifo("fifo")
    fifo = _os.open("fifo", _os.O_RDWR)
    ours, theirs = socket.socketpair()
    on_pipe, on_socket = ("pipe", f"pipe {inode(pipe)}"), ("socket", f"socket {inode(ours.fileno())}")
    lock, shared = threading.Lock(), multiprocessing.get_context("fork").Lock()
    lock.acquire(), shared.acquire()
    child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    start("read", *on_pipe, _os.read, pipe, 1)
    start("fifo", "pipe", f"pipe {inode(fifo)}", _os.read, fifo, 1)
    start("recv", *on_socket, ours.recv, 1)
    start("poll", *on_pipe, polled(select.poll(), pipe))
    start("epoll", *on_socket, polled(select.epoll(), ours))
    start("select", *on_socket, select.select, [ours], [], [])
    start("two sockets", "socket", "", select.select, [ours, theirs], [], [])
    start("empty select", "sleep", "", select.select, [], [], [], 1000)
    start("sleep", "sleep", "", time.sleep, 1000)
    start("waitpid", "child", f"pid {child.pid}", _os.waitpid, child.pid, 0)
    start("lock", "lock", "lock 0x", lock.acquire)
    start("shared lock", "lock", f"semaphore {semaphore_inode()}", shared.acquire)
    start("eventfd", "other", "", _os.read, _os.eventfd(0), 8)
    tell(json.dumps(expected))
"""

# Makes the files in /proc/self/task whose paths contain $REFUSED look forbidden.
REFUSING = """
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
int open64(const char *path, int flags, int mode) {
    if (strstr(path, "/proc/self/task") && strstr(path, getenv("REFUSED"))) return errno = EACCES, -1;
    return syscall(SYS_openat, -100, path, flags, mode);
}
"""

# Looks for the files of cgroups under the current folder.
OWN_CGROUPS = """
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
int open64(const char *path, int flags, int mode) {
    int is_ours = !strcmp(path, "/proc/self/cgroup") || !strncmp(path, "/sys/fs/cgroup", 14);
    return syscall(SYS_openat, -100, path + is_ours, flags, mode);
}
"""

NATIVE_POOL = """
#define _GNU_SOURCE
#include <pthread.h>
#include <time.h>
static void *crunch(void *unused) {
    pthread_setname_np(pthread_self(), "cruncher");
    struct timespec used = {0};
    for (; !used.tv_sec && used.tv_nsec < 100000000; clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used))
        for (volatile int i = 0; i < 1000000; i++) {}
    return 0;
}
void run(int joins_in) {
    pthread_t threads[2];
    for (int i = 0; i < 2; i++) pthread_create(&threads[i], 0, crunch, 0);
    if (joins_in) for (int i = 0; i < 2; i++) while (pthread_tryjoin_np(threads[i], 0)) {}
    else for (int i = 0; i < 2; i++) pthread_join(threads[i], 0);
}
"""


def refusing(lab, part):
    return preloading(lab, REFUSING) | {"REFUSED": part}


def waits_of(sampled, names):
    latest = sampled.latest()
    found = {name: [latest[name].wait, latest[name].subject] for name in names if name in latest}
    return {
        name: [wait, "lock 0x" if subject.startswith("lock 0x") else subject]
        for name, (wait, subject) in found.items()
    }


def test_each_kind_of_wait_is_told_apart_with_what_it_is_for(lab):
    job = Job(lab, WAITERS)
    expected = json.loads(job.hear())
    assert waits_of(job.until(lambda sampled: sampled.is_idle), expected) == expected


def test_without_the_system_call_a_wait_is_named_or_unknown_but_never_wrong(lab):
    """As after setuid."""
    job = Job(lab, WAITERS, env=refusing(lab, "/syscall"))
    expected = json.loads(job.hear())
    found = waits_of(job.until(lambda sampled: sampled.is_idle), expected)
    assert {name: wait for name, (wait, _) in found.items() if wait not in (expected[name][0], "other")} == {}
    assert found.keys() == expected.keys()
    assert "did not tell what some of its waits were for" in job.finish().processes[job.pid]["reason"]


def test_without_proc_there_are_stacks_and_running_time_and_the_rest_is_said_to_be_missing(lab):
    program = """
    def busy(): work(7_000_000)
    for _ in rounds(): busy()
    """
    job = Job(lab, WORK + program, env=refusing(lab, ""))
    assert running_share(job.rounds(7), "busy") > 1 / 3
    sampled = job.until(lambda sampled: sampled.is_idle)
    assert sampled.latest()["MainThread"].wait == "other"
    assert (
        sampled.decoder.lacks == layout.LACKS_WAITS | layout.LACKS_QUEUE_TIMES | layout.LACKS_NATIVE_THREADS
    )


@pytest.mark.skipif(FREE_THREADED, reason="there is no GIL")
def test_a_wait_for_the_gil_names_its_holder(lab):
    program = """
    import ctypes, threading
    def hold(): ctypes.PyDLL(None).pause()
    threading.Thread(target=hold, name="holder").start()
    while True: pass
    """
    expected = {"MainThread": ["gil", "holder"], "holder": ["sleep", ""]}
    latest = Job(lab, program).until(lambda sampled: waits_of(sampled, expected) == expected).latest()
    assert (latest["holder"].holds_gil, latest["MainThread"].holds_gil) == (True, False)


def test_threads_that_share_a_core_wait_for_it(lab):
    program = """
    import hashlib, threading
    _os.sched_setaffinity(0, [min(_os.sched_getaffinity(0))])
    data, used, together = bytes(10_000_000), [], threading.Barrier(3)
    def crunch():
        together.wait()
        for _ in range(6): hashlib.sha512(data).digest()
        used.append(_time.thread_time())
    for _ in rounds(lambda: sum(used)):
        threads = [threading.Thread(target=crunch) for _ in range(3)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
    """

    def queued_s(one):
        return (
            sum(s.until_ns - s.since_ns - s.running_ns for s in one.inside("crunch") if s.wait == "core")
            / 1e9
        )

    rounds = Job(lab, program).rounds(7)
    assert running_share(rounds, "crunch") == pytest.approx(1, abs=0.25)
    assert median(rounds, lambda one: queued_s(one) / one.used_s) > 1


def test_the_usable_cores_are_recorded(lab):
    job = Job(lab, "", prefix=ONE_CORE)
    job.now()
    assert 0 < job.finish().processes[job.pid]["cores"] <= 1


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/a/b", "a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"},
        {"proc/self/cgroup": "0::/outside/the/container", "cpu.max": "25000 50000"},
        {
            "proc/self/cgroup": "3:cpuset:/\n2:cpu,cpuacct:/a\n0::/",
            "cpu/cpu.cfs_quota_us": "-1",
            "cpu/a/cpu.cfs_quota_us": "50000",
            "cpu/a/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["an ancestor's", "a container's", "version 1"],
)
def test_a_cgroups_quota_limits_the_usable_cores(lab, files):
    for name, text in files.items():
        path = lab.folder / (name if name.startswith("proc/") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert Job(lab, "", env=preloading(lab, OWN_CGROUPS)).now().decoder.cores == 0.5


def test_work_is_not_charged_to_the_sleep_that_follows_it(lab):
    program = """
    import time
    def rest(): time.sleep(0.007)
    def toil(): work(400_000)
    for _ in rounds():
        for _ in range(25): toil(), rest()
    """
    rounds = Job(lab, WORK + program, rate=200).rounds(11)
    assert running_share(rounds, "rest") < 0.15
    assert running_share(rounds, "toil") == pytest.approx(1, abs=0.4)


def test_threads_that_live_for_a_few_milliseconds_add_up(lab):
    program = """
    import threading, time
    def handle():
        while time.thread_time() < 0.005: work(20_000)
        used.append(time.thread_time())
    used = []
    for _ in rounds(lambda: sum(used)):
        for _ in range(30):
            thread = threading.Thread(target=handle)
            thread.start()
            thread.join()
    """
    assert running_share(Job(lab, WORK + program).rounds(11), "handle") == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("joins_in", [0, 1], ids=["waiting for them", "working beside them"])
def test_the_time_of_native_threads_goes_to_the_line_that_uses_them(lab, joins_in):
    lab.compile_library(NATIVE_POOL)
    program = f"""
    import ctypes, threading, time
    def bystander():
        while not threading.Event().wait(0.05): pass
    threading.Thread(target=bystander, daemon=True).start()
    library = ctypes.CDLL("./library.so")
    def heavy(): library.run({joins_in})
    for _ in rounds(time.process_time): heavy()
    """

    def given_s(one):
        return sum(sample.native_ns for sample in one.inside("heavy")) / 1e9

    def native_s(one):
        return sum(sample.running_ns for sample in one.samples if sample.is_native) / 1e9

    rounds = Job(lab, program, rate=300).rounds(7)
    native = [sample for one in rounds for sample in one.samples if sample.is_native and sample.running_ns]
    assert "cruncher" in {rounds[-1].names.get(sample.tid) for sample in native}
    assert not any(sample.frames for sample in native)
    assert median(rounds, lambda one: given_s(one) / (native_s(one) or 1)) == pytest.approx(1, abs=0.1)
    assert median(rounds, given_s) == pytest.approx(0.2, rel=0.25)
    whole = median(rounds, lambda one: (given_s(one) + one.running_s("heavy")) / one.used_s)
    assert whole == pytest.approx(1, abs=0.25)


def test_an_event_loop_does_not_wait_for_the_socket_that_wakes_it(lab):
    program = """
    import asyncio, socket, threading
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    async def receive(): await asyncio.get_running_loop().sock_recv(ours, 1)
    async def for_ever(): await asyncio.Future()
    works = {"timer": asyncio.sleep(1000), "socket": receive(), "event": for_ever()}
    for name, work in works.items():
        threading.Thread(target=asyncio.run, args=(work,), name=name, daemon=True).start()
    tell(_os.fstat(ours.fileno()).st_ino)
    """
    job = Job(lab, program)
    expected = {"timer": ["sleep", ""], "socket": ["socket", f"socket {job.hear()}"], "event": ["other", ""]}
    job.now()
    assert waits_of(job.until(lambda sampled: sampled.is_idle), expected) == expected


def test_the_time_in_a_fork_goes_to_the_line_that_forked(lab):
    """The sampler is away meanwhile. The hook stands for the copying of a large process's tables."""
    program = """
    import time
    def slow():
        end = time.thread_time() + 0.04
        while time.thread_time() < end: sum(range(50_000))
    _os.register_at_fork(after_in_parent=slow)
    def forks(): return _os.fork()
    def waits(): _os.wait(), time.sleep(0.03)
    for _ in rounds():
        forks() or _os._exit(0)
        waits()
    """
    rounds = Job(lab, program).rounds(11)
    assert running_share(rounds, "forks") > 0.5 > 3 * running_share(rounds, "waits")


def test_a_thread_of_the_programs_may_have_a_name_like_ours(lab):
    program = """
    import ctypes, threading
    def wait():
        ctypes.CDLL(None).prctl(15, b"fsprof-mine")  # PR_SET_NAME
        tell(), threading.Event().wait()
    hear()
    __import__("_thread").start_new_thread(wait, ())
    """
    job = Job(lab, program)
    job.tell(), job.hear()
    job.now()
    latest = job.until(lambda sampled: sampled.is_idle).latest()
    assert any(frame.name == "wait" for sample in latest.values() for frame in sample.frames)
