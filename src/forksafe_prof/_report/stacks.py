"""The stacks of a trace, each stored once, and the time that threads spent in them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from forksafe_prof._report import frames, imports
from forksafe_prof._report.frames import Function
from forksafe_prof._report.rows import Row

MOST_FUNCTIONS = 100_000
MOST_STACKS = 200_000
_DEEPEST = 1024
_LONGEST_NAME = 400
_ROUNDING_NS = 1000  # slices may overlap by this much: a Unix time in float microseconds is not exact
NO_CLOCK = -1


@dataclass(slots=True)
class Time:
    wall_ns: int = 0
    cpu_ns: int = 0
    visits: int = 0
    native_ns: int = 0  # the CPU time of the native threads that worked for it meanwhile
    waits_ns: dict[str, int] | None = None  # its time off a core, by state, as far as the trace tells that

    def add(self, other: "Time") -> None:
        self.wall_ns += other.wall_ns
        self.cpu_ns += other.cpu_ns
        self.visits += other.visits
        if other.waits_ns:
            if (waits_ns := self.waits_ns) is None:
                self.waits_ns = other.waits_ns.copy()
            else:
                for wait, ns in other.waits_ns.items():
                    waits_ns[wait] = waits_ns.get(wait, 0) + ns
        self.native_ns += other.native_ns

    def add_wait(self, wait: str, ns: int) -> None:
        if self.waits_ns is None:
            self.waits_ns = {}
        self.waits_ns[wait] = self.waits_ns.get(wait, 0) + ns

    def waited_ns(self, wait: str) -> int:
        return self.waits_ns.get(wait, 0) if self.waits_ns else 0

    @property
    def all_cpu_ns(self) -> int:
        return self.cpu_ns + self.native_ns

    @property
    def unqueued_ns(self) -> int:
        """Its time, less the queueing for a core that a busy machine adds."""
        return self.wall_ns - self.waited_ns("core")

    @property
    def blocked_ns(self) -> int:
        """Its waiting, apart from that for a core or the GIL."""
        return self.wall_ns - self.cpu_ns - self.waited_ns("core") - self.waited_ns("gil")


def native_left_over(native_ns: int, self_times: Iterable[Time]) -> Time | None:
    """The native threads' CPU time that is beside no function, unless it is too small to matter."""
    whole = Time()
    for time in self_times:
        whole.add(time)
    left_ns = native_ns - whole.native_ns
    return Time(native_ns=left_ns) if left_ns > (whole.cpu_ns + native_ns) / 100 else None


@dataclass(slots=True, eq=False)
class Stack:
    number: int
    parent: "Stack | None"
    function: Function
    marks: int
    own: Function | None  # the innermost frame of the user's own code
    waits: bool  # its function is one that is known to block; for traces with no CPU clock
    task: Function | None = None  # what a pool's worker loop has called
    target: Function | None = None  # what a multiprocessing child was started to run
    importing: Function | None = None  # the outermost import, such as "import sklearn"
    _users_frame: Function | None = None
    _is_recursive: bool | None = None

    def functions(self) -> list[Function]:
        """From the outermost."""
        found, stack = [], self
        while stack.parent:
            found.append(stack.function)
            stack = stack.parent
        return found[::-1]

    def users_frame(self) -> Function | None:
        """The innermost. `own` differs from it in a wait for a batch, where that is the loader's frame."""
        return self._users_frame

    def is_recursive(self) -> bool:
        """Whether its function is also one of its callers."""
        if self._is_recursive is None:
            self._is_recursive = self.parent is not None and self.function in self.parent.functions()
        return self._is_recursive

    def taker(self) -> Function | None:
        """In a wait for a batch: the user's function that asked for it."""
        stack = self
        while stack.parent and stack.marks & frames.WAIT_FOR_BATCH:
            stack = stack.parent
        return stack.own


class Stacks:
    """Numbers each function and each stack. Once it is full, a new frame's time goes to its caller."""

    def __init__(self) -> None:
        self.functions = [Function("(other)")]
        self.all = [Stack(0, None, Function("all"), 0, None, False)]
        self.is_full = False
        self._numbers: dict[tuple[object, ...], int] = {}
        self._traits: dict[int, tuple[int, bool, bool, bool, bool]] = {}
        self._children: dict[int, int] = {}
        self._imports: dict[tuple[Stack, Function], int] = {}

    def marks_of(self, stacks: Iterable[int]) -> int:
        """All that any of these has."""
        marks = 0
        for number in set(stacks):
            marks |= self.all[number].marks
        return marks

    def number_of(self, name: str, file: object = "", line: object = 0) -> int:
        """A `file` of None asks for the place to be taken from the name, where Kineto puts it."""
        try:
            return self._numbers[name, file, line]
        except KeyError:
            pass
        except TypeError:  # a list or dict
            return self.number_of(name)
        if len(name) > _LONGEST_NAME:
            return self.number_of(name[: _LONGEST_NAME - 3] + "...", file, line)
        if isinstance(file, str) and len(file) > _LONGEST_NAME:
            return self.number_of(name, "..." + file[3 - _LONGEST_NAME :], line)
        if file is None:
            number = self.number_of(*frames.from_kineto(name))
            if " at 0x" not in name and number:  # names with addresses could fill any cache
                self._numbers[name, file, line] = number
            return number
        if len(self.functions) >= MOST_FUNCTIONS:
            self.is_full = True
            return 0
        self._numbers[name, file, line] = len(self.functions)
        self.functions.append(Function(name, str(file), line if type(line) is int else 0))
        return len(self.functions) - 1

    def call(self, caller: int, number: int) -> int:
        """The number of the stack that results when stack `caller` calls function `number`."""
        key = caller * MOST_FUNCTIONS + number
        found = self._children.get(key)
        if found is not None:
            return found
        function, parent = self.functions[number], self.all[caller]
        # Imports come first and have most stacks. They must leave room for the work that follows.
        if len(self._children) >= (MOST_STACKS // 2 if parent.importing else MOST_STACKS):
            self.is_full = True
            return caller
        if function.file.startswith(imports.MACHINERY):
            found = caller if parent.importing else self._import(parent, imports.LOADING)
        elif parent.importing and (named := imports.import_of(function)):
            found = self._import(_importer(parent), named)
        else:
            found = self._plain_call(parent, number)
        self._children[key] = found
        return found

    def _plain_call(self, parent: Stack, number: int) -> int:
        function = self.functions[number]
        if number not in self._traits:
            kinds = function.is_inline(), function.begins_a_child(), function.is_own_code()
            self._traits[number] = (function.marks(), *kinds, function.is_known_to_wait())
        marks, is_inline, begins_a_child, is_own, waits = self._traits[number]
        if parent.number and is_inline:
            return parent.number
        if parent.number and begins_a_child:
            return self.call(0, number)
        return self._add(parent, function, marks, is_own, waits).number

    def _import(self, parent: Stack, function: Function) -> int:
        """A package whose modules import one another is one frame."""
        if parent.function == function:
            return parent.number
        if (parent, function) not in self._imports:
            stack = self._add(parent, function, frames.IMPORT, function.is_own_code(), waits=False)
            stack.importing = parent.importing or function
            self._imports[parent, function] = stack.number
        return self._imports[parent, function]

    def _add(self, parent: Stack, function: Function, marks: int, is_own: bool, waits: bool) -> Stack:
        # A wait for a batch is charged to the loader's frame, not to the user's loop that asked.
        own = function if is_own or marks & frames.WAIT_FOR_BATCH else parent.own
        task = parent.task or (function if parent.marks & frames.POOL_WORKER else None)
        target = parent.target or (function if _is_target(function, parent.function) else None)
        stack = Stack(len(self.all), parent, function, parent.marks | marks, own, waits, task, target)
        stack.importing = parent.importing
        stack._users_frame = function if is_own else parent._users_frame
        self.all.append(stack)
        return stack

    def stack_of(self, functions: Iterable[tuple[str, str, int]]) -> Stack:
        """From the name, file and line of each frame, the outermost first."""
        number = 0
        for function in functions:
            number = self.call(number, self.number_of(*function))
        return self.all[number]

    def flatten(self, slices: Iterable[Row]) -> Iterator[Row]:
        """From nested slices of one thread to its segments: start, end, the one stack then, and CPU time.

        A slice is its start, minus its end, its place in the file, its function, and the CPU clock at both
        edges; any further columns are ignored. In that order, callers come before their callees.
        """
        nest: list[tuple[int, int, int]] = []  # end, stack, and the clock at the end
        now = clock = 0

        def segment(until: int, stack: int, clock_then: int) -> Row:
            if NO_CLOCK in (clock, clock_then):
                return now, until, stack, 0 if self.all[stack].waits else until - now
            return now, until, stack, min(max(clock_then - clock, 0), until - now)

        for row in slices:
            start, minus_end, _, function, start_clock, end_clock = row[:6]
            end = -minus_end
            while nest and (nest[-1][0] <= start or nest[-1][0] < min(start + _ROUNDING_NS, end)):
                until, stack, clock_then = nest.pop()
                if until > now:
                    yield segment(until, stack, clock_then)
                    now = until
                clock = clock_then
            caller = 0
            if nest:
                if len(nest) >= _DEEPEST:
                    continue
                end, caller = min(end, nest[-1][0]), nest[-1][1]
                if start > now:
                    yield segment(start, caller, start_clock)
            now, clock = max(now, start) if caller else start, start_clock
            nest.append((end, self.call(caller, function), end_clock))
        for until, stack, clock_then in reversed(nest):
            if until > now:
                yield segment(until, stack, clock_then)
                now = until
            clock = clock_then


def _importer(stack: Stack) -> Stack:
    """From the stack that runs a module's code, to the one that asked for the import.

    Between them lie the frame for a module that had no name yet, with any import hook's, or else built-ins.
    """
    while stack.parent and (
        stack.importing == imports.LOADING
        or (stack.importing and not stack.function.file and not imports.is_import(stack.function))
    ):
        stack = stack.parent
    return stack


def _is_target(function: Function, caller: Function) -> bool:
    """The `target` of a multiprocessing.Process, or the run() of a subclass."""
    if caller.begins_a_child():
        return function.short_name == "run" and not function.calls_a_target()
    return caller.calls_a_target()


class Profile:
    """Time by stack."""

    def __init__(self, is_measured: bool = True) -> None:
        self.times: defaultdict[Stack, Time] = defaultdict(Time)
        self.is_measured = is_measured  # if False, CPU times are guessed from the functions' names

    def add(self, other: "Profile") -> "Profile":
        for stack, time in other.times.items():
            self.times[stack].add(time)
        self.is_measured &= other.is_measured
        return self

    def where(self, wanted: Callable[[Stack], object]) -> "Profile":
        chosen = Profile(self.is_measured)
        chosen.times.update((stack, time) for stack, time in self.times.items() if wanted(stack))
        return chosen

    def marked(self, marks: int) -> "Profile":
        return self.where(lambda stack: stack.marks & marks)

    def unmarked(self, marks: int) -> "Profile":
        return self.where(lambda stack: not stack.marks & marks)

    def total(self) -> Time:
        total = Time()
        for time in self.times.values():
            total.add(time)
        return total

    def with_callees(self) -> dict[Stack, Time]:
        """For each stack and each of its callers, down to the empty one: its time with all that it called."""
        found: dict[Stack, Time] = {}
        for innermost, time in self.times.items():
            stack: Stack | None = innermost
            while stack and stack not in found:
                found[stack], stack = Time(), stack.parent
            found[innermost].add(time)
        for callee in sorted(found, key=lambda stack: -stack.number):  # a caller has a lower number
            if callee.parent:
                found[callee.parent].add(found[callee])
        return found

    def by(self, keys: Callable[[Stack], Iterable[Function]]) -> dict[Function, Time]:
        """Longest first."""
        found: defaultdict[Function, Time] = defaultdict(Time)
        for stack, time in self.times.items():
            for function in keys(stack):
                found[function].add(time)
        return dict(sorted(found.items(), key=lambda item: (-item[1].wall_ns, item[0])))

    def by_self(self) -> dict[Function, Time]:
        return self.by(lambda stack: [stack.function])

    def by_total(self) -> dict[Function, Time]:
        callers = Profile()
        callers.times.update(self.with_callees())
        return callers.by(lambda stack: [stack.function] if stack.parent and not stack.is_recursive() else ())

    def by_owner(self) -> dict[Function, Time]:
        """A library's time goes to the user's function that called it, which is the one they can change."""
        return self.by(lambda stack: [stack.own or stack.function])


def combined(profiles: Iterable[Profile]) -> Profile:
    whole = Profile()
    for profile in profiles:
        whole.add(profile)
    return whole
