"""A process under the scheduler: what its threads can do, what must hold, and the stand-ins.

Shipped, and run as they are: the files that build.py lists. Stood in for: the kernel; the interpreter, so
fork.c and door.c, and no GIL orders anything; and the duties of the monitor, the sampler and the Worker.
The fork itself is only a stretch of time in the parent. No child is followed.
"""

import contextlib
import errno
from types import SimpleNamespace

from forksafe_prof._base.settings import Settings
from forksafe_prof._base.units import MS_NS, NEVER_NS
from tests.worker.fork.interleavings.build import load_python
from tests.worker.fork.interleavings.scheduler import Scheduler

MONITOR, CONFIG, SAMPLER = range(3)
NAMES = ("monitor", "config", "sampler")
SETTLE_NS = 100 * MS_NS  # less than the monitor's tick, which would hide a lost wake-up
TICK_NS = 250 * MS_NS


def nothing(*arguments):
    return None


class World:
    def __init__(self, core, bug=()):
        self._core = core
        self.scheduler = scheduler = Scheduler(core)
        self._check, self._switch_point = scheduler.check, scheduler.switch_point
        scheduler.reset()
        core.set_world(self._dispatch)
        core.set_switch_point(scheduler.switch_point)
        core.set_work(nothing, 50_000_000)  # `ask_quietly` below calls the real one
        for name in ("catch_up", "follow_time_namespace", "set_marker", "install_hooks"):
            setattr(core, name, nothing)
        core.shielded = core.shielded_method = lambda function: function
        core.hooks_are_installed = lambda: True
        core.close_door = self._close_door
        config = SimpleNamespace(path=None, refresh=nothing, settings=Settings)
        stand_ins = {
            "core": core,
            "diagnostics": SimpleNamespace(report=self._report, report_bug=self._report_bug),
            "Worker": lambda *arguments: Worker(self, core, config),
            "ConfigFile": lambda: config,
            "Identity": SimpleNamespace,
            "INTEGRATIONS": (),
            "is_switched_off": nothing,
            "session": SimpleNamespace(settle=nothing, close=nothing, reset_in_child=nothing),
            "environment": SimpleNamespace(export=nothing, restore=nothing),
            "fsprof_dir": SimpleNamespace(locate=lambda: "/nowhere"),
            "procfs": SimpleNamespace(marker_name=nothing),
        }
        copies = load_python(stand_ins, scheduler.switch_point, bug)
        self._lifecycle, self._hooks = copies["lifecycle"], copies["hooks"]
        self._lifecycle._CALL_DEADLINE_NS = 200 * MS_NS  # to keep schedules with a stuck thread short
        self._protocol = self._hooks.protocol
        self._statics = bytes(core.statics)
        self.seen = set()  # what has happened under any schedule, to show that a cast does what it is for

    def play(self, given, cast, schedule, widths=None):
        """Does each of `given` in turn, and then all of `cast` at once, under the schedule."""
        self._reset()
        scheduler = self.scheduler
        for part in given:
            scheduler.spawn(part, getattr(self, part))
            scheduler.run()
        scheduler.set_clock(scheduler.now_ns + self._delay_ns)
        self._cast = " ".join(cast)
        if "stop" in cast and "start" in self._cast:
            scheduler.stall_ns += 10 * MS_NS  # stop() polls for a start() by another thread
        for part in cast:
            scheduler.spawn(part, getattr(self, part))
        scheduler.widths = widths
        scheduler.run(schedule, SETTLE_NS)
        scheduler.widths = None
        self._recover()
        self._check_settled()
        self._wind_down()

    def _reset(self):
        """The Python needs none, since the last schedule ended with stop()."""
        self._core.statics[:] = self._statics
        self.scheduler.reset()
        self._sleepers, self._pipe, self._kernel_events, self._events_seen = {}, 0, 0, {}
        self._in_place, self._guarded, self._forking = {}, [], {}
        self._in_lock = None
        self._is_closed = self._has_pending_call = False
        self._cast, self._delay_ns = "", 0
        self._is_connected = True
        self._stuck = self._inside_work = self._slow_fork_is_on = None
        self._failures_left, self._has_failed, self._problems = 0, False, []
        self._asked, self._work_was_put_off, self._rounds = None, False, 0
        self._feed_count = self._capture = self._sampled = self._ring = 0
        self._held, self._sampling = set(), set()

    # What must hold once all is quiet

    def _recover(self):
        """A stuck thread comes back; and after a failure, the next fork starts what is missing."""
        if self._stuck:
            self._stuck = None
            self.scheduler.run(settle_ns=SETTLE_NS)
        self._failures_left = 0
        if self._has_failed:
            self.scheduler.spawn("fork", self.fork)
            self.scheduler.run(settle_ns=SETTLE_NS)
        if self._work_was_put_off:  # it is tried again when the monitor next wakes
            self.scheduler.run(settle_ns=TICK_NS + SETTLE_NS)

    def _check_settled(self):
        is_armed = self._lifecycle._worker and not self._is_closed
        feeds = {self._capture, self._ring} - {0} if is_armed else set()
        wanted = ["monitor"] * bool(is_armed) + ["sampler"] * bool(feeds)
        running = sorted(name.partition("#")[0] for name in self._our_threads())
        self._check(running == wanted, f"in the end {running} run, and not {wanted}")
        self._check(
            self._sampling == feeds, f"in the end feeds {self._sampling} are sampled, and not {feeds}"
        )
        self._check(self._held == feeds, f"in the end feeds {self._held} are held, and not {feeds}")
        if is_armed and self._asked:
            self._check(self._core.is_work_done(self._asked), "work that was asked for is never done")

    def _wind_down(self):
        self._cast, self.scheduler.stall_ns = "", 0
        self.scheduler.spawn("stop", self.stop)
        self.scheduler.run()
        self._check(not self.scheduler.tasks and not self._held, "stop() left something behind")

    def _our_threads(self):
        return [task.name for task in self.scheduler.tasks if task.is_ours]

    # Parts: what is given, or what one thread of the program does

    def start(self):
        self._lifecycle.start()

    def stop(self):
        self._lifecycle.stop()
        self._check_all_gone("stop()")

    def stop_then_start(self):
        self._lifecycle.stop()
        self.start()

    def exit(self):
        self._protocol.at_exit()
        self._check_all_gone("exit")

    def _check_all_gone(self, what):
        if self._stuck or "start" in self._cast:
            return
        left = self._our_threads()
        if "fork" in self._cast or "resume" in self._cast or (self._is_closed and "flight" in self._cast):
            # If a fork had stopped the sampler, or a ring came late, it starts again only to end its feeds.
            left = [name for name in left if not name.startswith("sampler")]
        self._check(not left, f"{what} left {left}")

    def set_role(self):
        self._lifecycle.set_role("role")

    def fork(self, meanwhile=nothing):
        me, began_ns = self.scheduler.current, self.scheduler.now_ns
        overruns = self._problems.count((me, "fork-overrun"))
        self._protocol.before()
        waited_ns = self.scheduler.now_ns - began_ns
        self._check(waited_ns <= self._protocol.deadline_ns, "a fork waited past its deadline")
        if self._problems.count((me, "fork-overrun")) == overruns:
            self._forking[me] = True
            self._check(not self._our_threads(), f"a fork saw {self._our_threads()}")
            self._check(set(self._guarded) <= {me}, "a fork cut guarded work")
        self.scheduler.step_aside()
        meanwhile()
        self._forking.pop(me, None)
        self._protocol.after_in_parent()
        self._protocol.resume()
        return waited_ns

    def fork_unresumed(self):
        """A fork that has yet to return to the program, which then calls `resume`."""
        self._protocol.before()
        self._protocol.after_in_parent()

    def resume(self):
        self._protocol.resume()

    def fork_twice(self):
        self.fork()
        self.fork()

    def fork_thrice_past_stuck(self):
        waits_ns = [self.fork(), self.scheduler.sleep(MS_NS), self.fork(), self.fork()]
        self._check(waits_ns[-1] < self._protocol.deadline_ns, "each fork waits for the same stuck thread")

    def slow_fork(self):
        def take_long():
            self.scheduler.sleep(25 * MS_NS)
            self._slow_fork_is_on = True
            self.scheduler.sleep(MS_NS)

        self.fork(take_long)

    def late_fork(self):
        """Begins while a slow fork has had our threads stopped for long."""
        self.scheduler.wait("late_fork", lambda: self._slow_fork_is_on, is_idle=True)
        rounds = self._rounds
        self.fork(lambda: self._rounds > rounds and self.seen.add("a turn between forks"))

    def guarded(self, inside=nothing):
        with self._hooks.fork_guard(), self.guarded_work():
            inside()

    def fork_in_guard(self):
        self.guarded(self.fork)

    def set_role_in_guard(self):
        self.guarded(self.set_role)

    def capture(self):
        """A capture begins, in place of any other, and the monitor hears of it."""
        self._feed_count += 1
        self._capture = self._feed_count
        self._core.wake_thread(MONITOR)

    def end_capture(self):
        self._capture = 0
        self._core.wake_thread(MONITOR)

    def flight(self):
        def offer_ring():
            if self._lifecycle._worker:
                self._feed_count += 1
                self._ring = self._feed_count
                with contextlib.suppress(OSError):
                    self._core.sample_into_ring(self._core.Ring(), self._ring)

        self._lifecycle._call(offer_ring)

    def end_flight(self):
        def offer_none():
            self._ring = 0
            self._core.sample_into_ring(None, 0)

        self._lifecycle._call(offer_none)

    def ask(self):
        self._asked = self._core.ask_for_work()

    def main_thread_is_late(self):
        """When the cast begins, the monitor is about to start the config thread."""
        self._delay_ns = 5 * MS_NS

    def take_call(self):
        """The main thread runs our pending call."""
        if self._has_pending_call:
            self._has_pending_call = False
            self._core.run_pending_call()

    def work_forks(self):
        """The program's code can run inside our work, from a finalizer or an import."""
        self._inside_work = self.fork

    def no_daemon(self):
        self._is_connected = False

    def stuck_config(self):
        self._stuck, self.scheduler.stall_ns = "config", NEVER_NS
        self.ask()
        self.scheduler.sleep(10 * MS_NS)

    def stuck_monitor(self):
        self._stuck, self.scheduler.stall_ns = "monitor", NEVER_NS
        self._core.wake_thread(MONITOR)

    def creation_fails(self):
        self._failures_left += 1

    # The Worker's and the program's side

    @contextlib.contextmanager
    def guarded_work(self):
        me = self.scheduler.current
        self._check(self._forking.keys() <= {me}, "guarded work began during a fork")
        self._guarded.append(me)
        self.scheduler.step_aside()
        yield
        self._guarded.remove(me)

    @contextlib.contextmanager
    def worker_call(self):
        self._check(not self._in_lock, "two threads use the worker at once")
        self._in_lock = True
        with self.guarded_work():
            yield
        self._in_lock = False

    def during_work(self):
        is_ours = self.scheduler.current.is_ours
        self.seen.add("work by the config thread" if is_ours else "work by the main thread")
        self._hang_if_stuck("config")
        if self._inside_work and not is_ours:
            self.seen.add("a fork inside work")
            self._inside_work()

    def worker_closed(self):
        self._ring = 0

    def _hang_if_stuck(self, name):
        self.scheduler.wait("a stuck call", lambda: self._stuck != name)

    def _report(self, name, message):
        self.seen.add(name)
        self._problems.append((self.scheduler.current, name))
        is_expected = self._has_failed if name == "thread-start" else self._stuck
        self._check(is_expected, f"{name}: {message}")

    def _report_bug(self, where, error):
        self.scheduler.fail_with_traceback()

    def _close_door(self):
        self._is_closed = True

    # Called by stand_ins.c, by name

    def _dispatch(self, name, *arguments):
        try:
            return getattr(self, name)(*arguments)
        except Exception:
            return self.scheduler.fail_with_traceback()

    def futex_wait(self, word, deadline_ns):
        me = self.scheduler.current
        sleepers = self._sleepers.setdefault(word, set())
        sleepers.add(me)
        self.scheduler.wait("futex_wait", lambda: me not in sleepers, deadline_ns)
        sleepers.discard(me)

    def futex_wake(self, word):
        self._switch_point("kernel futex_wake")
        self._kernel_events += 1
        self._sleepers.pop(word, set()).clear()

    def poll_pipe(self, timeout_ns):
        self._switch_point("kernel pipe")
        self.scheduler.wait("ppoll", lambda: self._pipe, self.scheduler.now_ns + timeout_ns)
        return self._pipe

    def read_pipe(self):
        self._switch_point("kernel pipe")
        self._pipe = 0

    def write_pipe(self):
        self._switch_point("kernel pipe")
        self._pipe += 1

    def os_thread_create(self, place):
        self._switch_point("kernel create")
        if self._failures_left:
            self._failures_left -= 1
            self._has_failed = True
            self.seen.add(f"no {NAMES[place]} thread")
            return errno.EAGAIN
        self._check(not self._forking, f"the {NAMES[place]} thread started during a fork")
        self.scheduler.spawn(NAMES[place], lambda: self._live(place), is_ours=True)
        return 0

    def _live(self, place):
        self._core.run_thread(place)
        # The kernel counts it for a while yet: as usual, until each other thread that can run has done so.
        self.scheduler.step_aside()
        self._kernel_events += 1

    def os_thread_exists(self, number):
        self._switch_point("kernel exists")
        self._events_seen[self.scheduler.current] = self._kernel_events
        return any(task.id == number for task in self.scheduler.tasks)

    def os_thread_pause(self):
        """The caller polls. To keep schedules short, it goes on only when it might see something new."""
        seen = self._events_seen.get(self.scheduler.current)
        self.scheduler.wait("pause", lambda: self._kernel_events != seen, self.scheduler.now_ns + 5 * MS_NS)

    def thread_id(self):
        return self.scheduler.current.id

    def enter_place(self, place):
        self._check(place not in self._in_place, f"two threads are in the {NAMES[place]} thread's place")
        self._in_place[place] = self.scheduler.current

    def leave_place(self, place):
        del self._in_place[place]

    def door_is_closed(self):
        self._switch_point("interpreter door")
        return self._is_closed

    def door_add_pending_call(self):
        self._has_pending_call = True
        return True

    def ask_quietly(self):
        stands_in = not self.scheduler.current.is_ours
        if stands_in:
            self.enter_place(CONFIG)
        due_ns = self._lifecycle._work()
        self._work_was_put_off |= not due_ns
        if stands_in:
            self.leave_place(CONFIG)
        return due_ns

    def client_is_listening(self):
        return self._is_connected

    def client_serve(self):
        self._rounds += 1
        self._hang_if_stuck("monitor")

    def captures_set_going(self):
        if self._sampled == self._capture:
            return
        ended, self._sampled = self._sampled, self._capture
        if ended:
            self._core.end_capture()
        if self._sampled:
            self._core.begin_capture(self._sampled)

    def captures_forget(self):
        self._capture = self._sampled = 0

    def control_keep(self, feed):
        self._held.add(feed)

    def control_release(self, feed):
        self._check(feed in self._held - self._sampling, f"feed {feed} is freed twice, or while it is in use")
        self._held.remove(feed)

    def ring_file_of(self):
        self._held.add(self._ring)
        return self._ring

    ring_file_release = control_release

    def sampler_new(self, feed):
        self._check(feed in self._held - self._sampling, f"feed {feed} begins twice, or after it was freed")
        self.seen.add("sampling")
        self._sampling.add(feed)
        return feed

    def sampler_run(self, feed):
        self._check(feed in self._sampling, f"feed {feed} is used after its end")

    def sampler_end(self, feed):
        self._sampling.remove(feed)


class Worker:
    """Has the real one's calls of the native threads, and guarded work in place of the rest."""

    recording = flight = None
    home = "/nowhere"

    def __init__(self, world, core, config):
        self._world, self._core, self.config = world, core, config
        self.identity, self.is_launched = SimpleNamespace(), False

    def launch(self, in_child):
        self.is_launched = True
        self.reconsider()
        with contextlib.suppress(OSError):
            self._core.start_monitor(0)

    def reconsider(self):
        with self._world.worker_call():
            self._core.look_for_captures(False)  # takes the monitor's lock

    def work(self):
        self.reconsider()
        with self._world.worker_call():
            self._world.during_work()
        return NEVER_NS

    def close(self):
        with self._world.worker_call():
            self._world.worker_closed()
