from array import array
from collections.abc import Callable
from typing import Any, Self, TypeVar, final, overload

_F = TypeVar("_F", bound=Callable[..., Any])

# cpython/checks.c

def features_off() -> dict[str, str]:
    """What a failed check has turned off, and why: "arming", "config-thread", "calls" or "stacks"."""

def try_reader() -> str | None:
    """Why no stack of this process can be read, as in a sandbox that refuses every copy of memory."""

# clock.c

def follow_time_namespace() -> None:
    """Keeps `now_ns` true after C code has moved this process to another time namespace."""

# runtime/futex_event.c

def now_ns() -> int:
    """CLOCK_MONOTONIC as it is outside any time namespace, out of reach of clock-faking test tools."""

def thread_key() -> int:
    """Names the OS thread. The forking thread keeps its key in the child."""

def thread_state_dict() -> dict[Any, Any]:
    """The calling thread's own, which Python frees with its state. gevent replaces `threading.local`."""
@final
class FutexEvent:
    """Read `count`, check the condition, then `wait`: no `notify` in between is missed."""

    def notify(self) -> None: ...
    def count(self) -> int: ...
    def wait(self, seen: int, deadline_ns: int, /) -> bool:
        """Waits for a `notify` or the deadline. False if the deadline had passed already."""

# runtime/environment.c

def move_variable_out(name: str, alias: str, /) -> bool:
    """If its entry is the one from exec, renames that to `alias` and adds a copy, which is safe to change."""

def move_variable_back(name: str, alias: str, /) -> None:
    """Undoes that. If the value differs now, or the entry has been copied since, it only removes `alias`."""

# runtime/files.c

def read_file(path: str, limit: int, /) -> bytes: ...
def list_directory(path: str, /) -> list[str]:
    """Leaves out names that start with a dot."""

def set_marker(name: bytes = ..., /) -> None:
    """Shows `name` in /proc/PID/maps. With no name, removes it."""

# encode/encode.c

def sift_calls(rows: memoryview, functions: int, start_ns: int, end_ns: int, /) -> tuple[bytes, bytes]:
    """The plain rows, and those that are flagged, damaged or touch either time. The rest lie outside."""

def split_records(data: bytes, offset: int, end: int, /) -> tuple[list[tuple[int, int, int, bytes]], int]:
    """The next few records, and the offset after them. There are none if no whole and sound one is there."""

def common_length(first: tuple[object, ...], second: tuple[object, ...], /) -> int:
    """How many items at their starts are equal."""

# encode/short_events.c

def drop_short_calls(rows: bytes, least_ns: int, sums: array[int], /) -> bytes:
    """The rows that are at least so long, or damaged. The rest are added to `sums`.

    That has five u64 for each function: count, length, the longest, the first start and the last end.
    """

def drop_short_gpu_records(
    records: tuple[tuple[int, int, int, bytes], ...], names: dict[bytes, bytearray], /
) -> bytes:
    """For each record, whether it stays. A launch goes only with all its work, and the latest call stays.

    A key of `names` is a u8 type, the u64 that names the record, and a call's u16 callback id and kind. Its
    value is seven u64: the sums as above, the least length that stays, and whether it is a launch.
    """

# encode/json.c

def slice_as_json(
    pid: int, tid: int, category: str, name: str, start_ns: int, end_ns: int, args: object, /
) -> bytes | None:
    """After a comma and a line feed. None if it is long, or holds an unusual text or value."""

def counter_as_json(start: bytes, time_ns: int, value: float, /) -> bytes:
    """`start` is the event up to its time."""

def frames_as_json(
    ended: list[Any], done: int, encode: Callable[[Any], tuple[bytes, bytes]], zero_ns: int, brief_ns: int, /
) -> tuple[bytes, int]:
    """A block of the `EndedFrames` after the first `done`, and how many are then done."""

def calls_as_json(
    rows: bytes, offset: int, functions: list[bytes], track: bytes, zero_ns: int, /
) -> tuple[bytes, int]:
    """A block of the rows from `offset`, and the offset at which to go on."""

# encode/proto.c

def encode_field(number: int, value: bytes | float, /) -> bytes:
    """An int as a varint of its low 64 bits, a float as a double."""

def decode_fields(message: bytes, /) -> list[tuple[int, Any]]:
    """The reverse, with varints signed. Damage raises ValueError."""

def event_packet(time_ns: int, type: int, track: bytes, details: bytes, /) -> bytes: ...
def calls_as_packets(
    rows: bytes, offset: int, functions: list[bytes], track: bytes, zero_ns: int, /
) -> tuple[bytes, int]: ...

# runtime/thread_bindings.c

def halt_threads(deadline_ns: int, /) -> bool:
    """Signals our threads and waits for them to go. False if one has not. Follow with `reopen_threads`."""

def reopen_threads() -> None:
    """Our threads may start again, though none is started here."""

def resume_threads() -> None:
    """Starts those that are wanted, unless a fork is under way. Raises OSError if one cannot start."""

def join_threads(deadline_ns: int, /) -> bool:
    """After `stop_monitor`. Never call it in a fork hook or with the guard held."""

# runtime/work.c

def set_work(work: Callable[[], int], wait_ns: int, /) -> None:
    """Run whenever the monitor needs Python. It returns when it is next due, or 0 if it could not run.

    Nothing waits longer than `wait_ns` for it, since C code with the GIL can hold it up for ever."""

def call_work_by(due_ns: int, /) -> None:
    """Unless the program is idle."""

def work_thread_key() -> int:
    """The `thread_key` of the thread that is in the work, or 0."""

# monitor/bindings.c. Those that change the monitor's state raise TimeoutError if it is stuck.

def prepare_monitor(home: bytes, config_path: bytes, message_version: int, wait_ns: int, /) -> None:
    """At arming; a child inherits it. `wait_ns` is how long later calls wait for a busy monitor."""

def describe_worker(identity: bytes, problems: bytes, /) -> None:
    """Packed fields. In a child, the first call also continues its parent's capture, if that selects it."""

def look_for_captures(must_read_home: bool, /) -> None:
    """Joins or leaves one now. It reads FSPROF_DIR anyway if that has changed."""

def follow_capture() -> tuple[str, Control] | None:
    """The id of the capture that has been joined. The work is then run when it ends."""

def leave_capture(capture_id: bytes, failure: bytes, /) -> None: ...
def start_monitor(first_tick_ns: int, /) -> None: ...
def stop_monitor(deadline_ns: int, /) -> None:
    """Forgets every capture, closes the connection and signals our threads."""

def monitor_is_connected() -> bool: ...
def monitor_problems() -> bytes:
    """Packed fields: each problem's name and message."""

def is_selected(selection: bytes, worker: bytes, /) -> bool:
    """Both are packed fields."""

def is_alive(pid: int, seen_ns: int, /) -> bool: ...

# runtime/door.c

def close_door() -> None:
    """No thread of ours enters the interpreter after this: the interpreter is about to end."""

# runtime/wrapper.c

@final
class Wrapper:
    """Calls `token = before(values, keys)`, `function`, then `after(token, result)`. Observers are shielded.

    `keys` names the last of `values`. It is left out if there are none, as `result` is if the call raised.
    """

    def __new__(cls, function: object, before: object = None, after: object = None, /) -> Self: ...

# runtime/shield.c

def shielded(function: _F, /) -> _F:
    """`function`, with signal handlers, collections and tracers held off. Positional arguments only."""

def shielded_method(function: _F, /) -> _F:
    """The same, for a class body."""

def pass_on_if_sent(error: BaseException, /) -> bool:
    """If another thread sent it, it is raised again once the shielded call has returned."""

def shield_from_compiler(swap: Callable[[Any], Any], /) -> None:
    """`swap` sets this thread's frame compiler and returns the last. Shielded calls then run with none."""

def call_on_main_thread(function: Callable[[], None], /) -> None:
    """Shielded, when the main thread next runs Python. Dropped if another call is waiting."""

# runtime/process_key.c

def process_key() -> int:
    """Differs in every descendant, even one that has this process's pid in another namespace."""

# runtime/namespaces.c

def leave_for_namespace_calls(restart_threads: Callable[[], None], /) -> None:
    """From now on our threads leave for os.unshare and os.setns. The callback follows each, shielded."""

# runtime/fork.c

def is_main_thread() -> bool: ...
def install_hooks(
    register_at_fork: Callable[..., None],
    before: Callable[[], None],
    after_in_parent: Callable[[], None],
    after_in_child: Callable[[], None],
    resume: Callable[[], None],
    /,
) -> bool:
    """Registers the hooks, shielded. `resume` runs once fork() has returned. False if done already."""

def free_locks(*objects: object) -> None:
    """In a child, before it uses objects that the parent's threads shared: one may be locked."""

def hooks_are_installed() -> bool: ...
def catch_up() -> None:
    """Runs the child's hooks now if this process was forked without Python's hooks."""

# sample/sampling.c

def sample_into_ring(ring: Ring, keep_ns: int, /) -> None:
    """Has the sampler thread feed this ring and no other; none, if it is closed."""

def await_last_samples(deadline_ns: int, /) -> None:
    """Waits until the sampler has let go of each capture that this process has left."""

# sample/greenlets.c

def begin_greenlets() -> Callable[..., None]:
    """Returns `note(greenlet, thread_ident=current)`, which makes a greenlet known to the reader."""

# record/control.c

@final
class Control:
    def __new__(cls, path: str, /) -> Self: ...
    def end_ns(self) -> int: ...
    def stop_reason(self) -> int: ...
    def generation(self) -> int:
        """How many control files of this capture came before this one."""

    def check(self, home: bytes, capture_id: bytes, /) -> int:
        """For the owner: looks for files that somebody has deleted, and returns the new `damage`."""

    def damage(self) -> int:
        """What the latest `check` found: one of `layout.DAMAGE_*`."""

    def disk_room(self, spool: bytes, /) -> int:
        """How many more bytes the spool may take before only the disk's margin is free."""

    def read(self) -> bytes: ...
    def stop(self, reason: int, at_ns: int = ..., /) -> None:
        """Ends the window at `at_ns`, by default now, unless it has ended by then."""

    def spend(self, size: int, /) -> bool:
        """Takes bytes from the budget, if it has them."""

    def adjust(self, size: int, made: int, removed: int) -> None:
        """Adds `size`, which may be negative, to the bytes used, and the others to the counts of segments.

        Count a segment as made once it is there, and as removed while it still is. The counts are of this
        generation's segments only.
        """

    def clear_pending(self) -> None:
        """Forgets the disk space that writers have announced, since those that ended never take it back."""

    def report(self, pid: int, ppid: int, birth_ns: int, cause: int, /) -> None: ...

# record/disk.c, record/mapped_file.c, record/ring_sweep.c

def disk_space(folder: str, /) -> tuple[int, int, bool]:
    """The free bytes, how many of them we leave to other programs, and whether there are inodes to spare."""

def create_file(path: str, content: bytes, /) -> None:
    """A new file that is safe to map: it has all its blocks, and only root can truncate it."""

def sweep_rings(folder: bytes, place: int, /) -> bool:
    """Frees the unused blocks of ended workers' rings, and removes those that have expired.

    It stops after a few milliseconds. Returns whether it had finished.
    """

# cupti/bindings.c

def gpu_has_driver() -> bool: ...
def gpu_hook_is_foreign() -> bool:
    """CUDA_INJECTION64_PATH names another tool."""

def gpu_is_suspect() -> bool:
    """An ancestor seems to have used CUDA before it forked."""

def gpu_phase() -> int: ...
def gpu_state() -> str:
    """What it last wrote for `collectors.gpu` in this capture, if anything."""

def gpu_watch(
    writer: Recorder,
    hold_path: bytes,
    wheels: bytes,
    toolkits: bytes,
    refusal: str | None,
    on_start: Callable[[], None],
    /,
) -> bool:
    """Starts CUPTI at the program's cuInit, or only records `refusal` then. False unless idle.

    Each folder of the two lists ends in NUL.
    """

def gpu_poll() -> None:
    """Starts CUPTI, on its own thread, if the program has initialised the driver."""

def gpu_save(deadline_ns: int, /) -> None:
    """Waits until finished work is in the spool."""

def gpu_stop(grace_ns: int, reason: str = ..., /) -> None:
    """Never waits."""

def gpu_settle(deadline_ns: int, /) -> bool:
    """Waits for a start or a stop that is under way."""

def gpu_release() -> bool:
    """Lets go of the writer and the driver's hook. False unless idle."""

def gpu_expect_idle_kineto() -> None:
    """torch.profiler has run and stopped, so a subscription that we find may be one that it left behind."""

def gpu_note_other_client() -> None:
    """Another profiler in the program is about to start CUPTI."""

def gpu_recall_buffers() -> None:
    """If idle, begins to take back the buffers that CUPTI still has. `gpu_settle` waits for that."""

def gpu_close() -> None:
    """Nothing calls CUPTI after this."""

def demangle(name: str, /) -> str: ...

# record/recorder.c

@final
class Recorder:
    """Receives this process's events from its creation until `close`. Its first record opens a segment.

    With a writer number other than 0, it takes notes only.
    """

    def __new__(
        cls, control: Control, prefix: bytes, ppid: int, birth_ns: int, namespace: int, writer: int = 0, /
    ) -> Self: ...
    def note(self, record_type: int, payload: bytes, /) -> bool: ...
    def on_gc(self, phase: str, info: dict[str, int], /) -> None: ...
    def close(self) -> None: ...

# record/ring.c, record/ring_pool.c

RING_BYTES: int

@final
class Ring:
    """The flight recorder: keeps this process's latest events, from its creation until `close`.

    It takes one of `slots` files in `folder`, and raises EBUSY if live processes have them all. `place` tells
    pid namespaces and boots apart. `facts` is a process record, which is kept however often the ring turns.
    """

    def __new__(
        cls, folder: bytes, slots: int, place: int, ppid: int, birth_ns: int, namespace: int, facts: bytes, /
    ) -> Self: ...
    def note(self, record_type: int, payload: bytes, /) -> bool: ...
    def set_facts(self, facts: bytes, /) -> None: ...
    def is_lost(self) -> bool:
        """The sampler thread has found it deleted, or given to another worker."""

    def close(self) -> None: ...

# record/span.c, record/marks.c

@final
class span:
    """Name a stretch of time. A context manager, and a decorator."""

    @overload
    def __new__(cls, function: _F, /) -> _F: ...  # type: ignore[misc]
    @overload
    def __new__(cls, name: object, /, **args: object) -> Self: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exc_info: object) -> None: ...
    def __call__(self, function: _F) -> _F: ...
    def __copy__(self) -> Self: ...

def complete_span(decorate: Callable[[span, Any], Any], attributes: dict[str, object], /) -> None:
    """Gives `span` the parts that are written in Python."""

def set_interruption_finder(find: Callable[[BaseException], BaseException | None], /) -> None:
    """Called, shielded, with what a value's `__repr__` or the like raised. What it returns is raised."""

def instant(name: object) -> None:
    """Mark this moment."""

def counter(name: object, value: object) -> None:
    """Plot a value over time."""

def step() -> None:
    """End one step of this process's main loop, and begin the next."""

def infer_step() -> None:
    """Like `step`, unless the program has called that."""

def steps_done() -> int: ...
def observe_steps(observer: Callable[[bool], None] | None, /) -> None:
    """It is called, shielded, with False before each boundary and True after."""

def link(side: int, key: str, /) -> None:
    """Makes the innermost open span one end of an arrow."""

def marks_were_missed() -> bool:
    """Whether a span or mark has found no recorder since the monitor joined its capture."""

def is_recording() -> bool: ...

# calls/tracer.c
def start_calls(
    recorder: Recorder,
    min_call_ns: int,
    uses_counter: bool,
    own_folder: str,
    on_displaced: Callable[[], None],
    /,
) -> bool:
    """False if other tools have every place. NotImplementedError if frames are laid out otherwise."""

def check_call_hooks() -> None:
    """Notices a hook that the program has taken. On 3.11, also hooks threads that are new or free again."""

def call_hook_is_lost() -> bool:
    """Whether the program has taken or removed a hook, even past the window's end."""

def stop_calls() -> None: ...
