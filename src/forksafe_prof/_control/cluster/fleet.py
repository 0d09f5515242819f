"""Talks to the agents of many hosts at once, from one thread. A host that fails drops out, and says why."""

import contextlib
import os
import resource
import selectors
import shlex
import signal
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Self

from forksafe_prof._base.errors import FsprofError, describe
from forksafe_prof._base.units import MS_NS, SECOND_NS, format_duration
from forksafe_prof._control.cluster import wire
from forksafe_prof._control.cluster.clock import Offset
from forksafe_prof._control.cluster.launchers import Launcher
from forksafe_prof._control.cluster.wire import Message
from forksafe_prof._native import core

# A conversation with one host. Each `yield` waits for that host's next message.
Conversation = Generator[None, Message, None]

_CONNECTING_AT_ONCE = 64
_TICK_NS = 100 * MS_NS
_EXIT_WAIT_NS = 2 * SECOND_NS
_FILES_EACH = 4


@dataclass(frozen=True)
class Cluster:
    hosts: list[str]
    launcher: Launcher
    fsprof: list[str]  # the command on the hosts
    timeout_ns: int  # for each answer
    slurm_job: str = ""


class HostError(FsprofError):
    def __init__(self, reason: str, outcome: str = "failed") -> None:
        super().__init__(reason)
        self.outcome = outcome


class Host:
    def __init__(self, name: str) -> None:
        self.name = name
        self.outcome = ""  # set when it drops out
        self.reason = ""
        self.activity = ("waiting to connect", 0.0)  # for the progress display
        self.news: list[str] = []  # of its capture, until the user has been told
        self.spool = ""  # on the host, once there is one
        self.clock: list[Offset] = []
        self.wall_less_monotonic_ns = 0
        self.heard_ns = 0
        # Once its output has ended: until when we wait for the launcher's exit status. Otherwise 0.
        self._exit_due_ns = 0
        self.process: subprocess.Popen[bytes] | None = None
        self.output_fd = -1
        self._decoder = wire.Decoder(wire.FROM_AGENT)
        self.inbox: deque[Message] = deque()

    def as_data(self) -> Message:
        """Its entry in a trace's `hosts`."""
        self._settle_reason()
        reason = self.reason
        if self.outcome and self.spool:
            reason += f". Its recording is kept there: fsprof recover {shlex.quote(self.spool)}"
        return {"host": self.name, "outcome": self.outcome or "traced", "reason": reason}

    def launch(self, argv: list[str], environment: dict[str, str] | None) -> None:
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - a pipe could fill and block it
        try:
            # In a session of its own, or Ctrl-C would cut the channel that the recording must come back on.
            self.process = subprocess.Popen(
                argv,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            self._stderr.close()
            raise HostError(f"cannot run {argv[0]}: {describe(error)}") from None
        assert self.process.stdin and self.process.stdout
        self._program = os.path.basename(argv[0])
        self._input, self._output = self.process.stdin, self.process.stdout
        self.output_fd = self._output.fileno()
        os.set_blocking(self._input.fileno(), False)

    def send(self, kind: str, **fields: object) -> None:
        """Never waits. A host that does not get the message is found out by its silence or its end."""
        with contextlib.suppress(OSError):
            self._input.write(wire.encode(wire.TO_AGENT, kind, fields))

    def read(self) -> None:
        data = os.read(self.output_fd, 1 << 20)
        if not data:
            self._exit_due_ns = core.now_ns() + _EXIT_WAIT_NS
            raise HostError("it ended")
        if messages := self._decoder.feed(data):
            self.inbox += messages
            self.heard_ns = core.now_ns()

    def stderr_tail(self) -> str:
        size = os.fstat(self._stderr.fileno()).st_size
        lines = (
            os.pread(self._stderr.fileno(), 2000, max(size - 2000, 0)).decode(errors="replace").splitlines()
        )
        return " / ".join([line.strip() for line in lines if line.strip()][-2:])[-400:]

    def _settle_reason(self) -> None:
        """Fills in why the launcher ended, from its exit status.

        It can exit well after its output ends. To wait for that when the output ends would hold up other
        hosts.
        """
        if self._exit_due_ns:
            self.reason, self._exit_due_ns = self._why_it_ended(), 0

    def _why_it_ended(self) -> str:
        assert self.process
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(max(self._exit_due_ns - core.now_ns(), 0) / SECOND_NS)
        status, words = self.process.returncode, self.stderr_tail() or self._decoder.last_other
        if "No such command 'agent'" in words:
            return "its fsprof is of a version that cannot be reached from another host"
        reason = f"{self._program} ended" + (f" with status {status}" if status else "")
        reason += f": {words}" if words else ""
        if not self.wall_less_monotonic_ns and (status == 127 or "execve()" in words):
            reason += "; if fsprof is not on the PATH there, name it with --remote-fsprof"
        return reason

    def hang_up(self) -> None:
        """At the end of its input an agent stops recording, keeps its spool and leaves."""
        if self.process:
            self._input.close()
            self._output.close()

    def reap(self, deadline_ns: int) -> None:
        if not self.process:
            return
        self._settle_reason()
        self._stderr.close()
        try:
            self.process.wait(max(deadline_ns - core.now_ns(), 0) / SECOND_NS)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(1)


class Fleet:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.hosts = [Host(name) for name in cluster.hosts]
        self.has_begun = False  # hosts may hold recordings from here on
        self.is_recording = False
        self.watchers: list[Callable[[Fleet], None]] = []  # called ten times a second
        self._selector = selectors.DefaultSelector()
        self._conversations: dict[Host, Conversation] = {}

    def __enter__(self) -> Self:
        _allow_files(len(self.hosts) * _FILES_EACH + 100)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._selector.close()
        for host in self.hosts:
            host.hang_up()
        deadline_ns = core.now_ns() + _EXIT_WAIT_NS
        for host in self.hosts:
            host.reap(deadline_ns)

    @property
    def live(self) -> list[Host]:
        return [host for host in self.hosts if not host.outcome]

    @property
    def busy(self) -> list[Host]:
        return list(self._conversations)

    def connect(self) -> None:
        self.converse(self._greet, _CONNECTING_AT_ONCE)

    def _greet(self, host: Host) -> Conversation:
        launcher, host.activity = self.cluster.launcher, ("connecting", 0)
        host.launch(launcher.command(host.name, [*self.cluster.fsprof, "agent"]), launcher.environment())
        hello = yield
        if (hello.get("protocol"), hello.get("version")) != (wire.PROTOCOL, wire.version()):
            raise HostError(f"it has forksafe-prof {hello.get('version')}, and this is {wire.version()}")
        host.wall_less_monotonic_ns = hello["wall_less_monotonic_ns"]
        host.activity = ("connected", 0)

    def converse(self, begin: Callable[[Host], Conversation], at_once: int | None = None) -> None:
        """Has one conversation with each live host, and returns when all are over."""
        waiting, tick_ns = deque(self.live), 0
        while waiting or self._conversations:
            if waiting and len(self._conversations) < (at_once or len(self.hosts)):
                if not (host := waiting.popleft()).outcome:
                    self._begin(host, begin(host))
                continue
            now_ns = core.now_ns()
            for key, _ in self._selector.select(max(tick_ns - now_ns, 0) / SECOND_NS):
                self._advance(key.data, is_readable=True)
            # Check for silent hosts only after reading. If we were paused ourselves, their answers are
            # waiting, and they must not be blamed.
            if now_ns >= tick_ns:
                self._drop_the_silent(now_ns - self.cluster.timeout_ns)
                for watcher in self.watchers:
                    watcher(self)
                tick_ns = core.now_ns() + _TICK_NS

    def _begin(self, host: Host, conversation: Conversation) -> None:
        host.heard_ns = core.now_ns()
        with self._dropping_on_error(host):
            next(conversation)
            self._conversations[host] = conversation
            self._selector.register(host.output_fd, selectors.EVENT_READ, host)
        self._advance(host, is_readable=False)

    def _advance(self, host: Host, is_readable: bool) -> None:
        with self._dropping_on_error(host):
            if is_readable:
                host.read()
            while host.inbox and host in self._conversations:
                message = host.inbox.popleft()
                if message["kind"] == "failed":
                    host.spool = message["spool"]
                    raise HostError(message["reason"], message["outcome"])
                if message["kind"] == "news":
                    host.news.append(str(message["text"]))
                else:
                    self._conversations[host].send(message)

    @contextlib.contextmanager
    def _dropping_on_error(self, host: Host) -> Generator[None, None, None]:
        try:
            yield
        except StopIteration:
            self._end_conversation(host)
        except (FsprofError, OSError) as error:
            self.drop(host, describe(error), getattr(error, "outcome", "failed"))
        except (ArithmeticError, KeyError, TypeError, ValueError) as error:
            self.drop(host, f"its answer made no sense ({describe(error)})")

    def _drop_the_silent(self, since_ns: int) -> None:
        for host in [host for host in self._conversations if host.heard_ns < since_ns]:
            waited = f"{format_duration(self.cluster.timeout_ns)} (--host-timeout)"
            words = f": {host.stderr_tail()}" if host.stderr_tail() else ""
            self.drop(host, f"it did not answer for {waited}{words}", "unresponsive")

    def drop(self, host: Host, reason: str, outcome: str = "failed") -> None:
        self._end_conversation(host)
        host.outcome, host.reason, host.activity = outcome, reason, (outcome, 0)
        host.hang_up()

    def _end_conversation(self, host: Host) -> None:
        if conversation := self._conversations.pop(host, None):
            self._selector.unregister(host.output_fd)
            conversation.close()


def _allow_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < count:
        raise FsprofError(f"so many hosts need {count} open files, and the limit is {hard} (ulimit -Hn)")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count), hard))
