"""Chooses the functions for the table of total times.

Most frames of a stack only pass their time on to one callee. A *chain* is a run of such frames, which all
have about the same time. One or two rows stand for it: the user's innermost function in it, and the library
function that this calls.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable

from forksafe_prof._report.frames import Function
from forksafe_prof._report.stacks import Profile, Stack, Time

_SAME_TIME = 0.9  # of the time of a chain's first frame
_LEAST_SHARE = 0.01  # for a library's function to stand beside the user's
_LEAST_STACK_SHARE = 0.0002  # smaller stacks are not looked into
_PASSING_WORTH = (
    0.05  # of the time of a user's function, where it only passes that on, as a script's top level does
)
_PRIVATE_WORTH = 0.5  # of the time of a library's private function
_IMPORTED_WORTH = 0.1  # of the time of what a library's import calls
# Decorators, dispatchers, what every thread or process begins with, and the marks of a torn or cut stack.
_WRAPPER_NAME = re.compile(
    r"<locals>\.\w*(wrap|inner|decorat|new_f|helper)\w*$|<lambda>$|^<module>$"
    r"|^<built-in function (exec|__import__)>"
    r"|(^|\.)(wrapper|wrapped|inner|__call__|\w*_call_impl|_bootstrap\w*)$|(torn stack|frames cut)\)$"
)
_WRAPPER_FILE = re.compile(r"<frozen runpy>$|(^|/)(runpy|contextlib)\.py$")
_RUNS_A_TARGET = re.compile(r"(^|/)(threading|multiprocessing/process|futures/thread)\.py$")


def choose(
    profile: Profile, total: dict[Function, Time], weight_ns: Callable[[Time], int], count: int
) -> list[Function]:
    """The `count` functions that tell most, the heaviest first. `total` is `profile.by_total()`."""
    weights = {function: weight_ns(time) for function, time in total.items()}
    tree = _CallTree(profile, weight_ns)
    worth = {function: float(ns) for function, ns in weights.items() if function.is_own_code()}
    for function, ns in tree.passed_on_ns.items():
        worth[function] = max(worth[function] - ns, _PASSING_WORTH * weights[function])
    least_ns = _LEAST_SHARE * tree.whole_ns if worth else 0
    for function, ns in tree.library_worth_ns.items():
        if weights[function] >= least_ns:
            worth[function] = min(ns, weights[function])
    chosen = sorted(worth or weights, key=lambda function: -(worth or weights)[function])[:count]
    return sorted(chosen, key=lambda function: (-weights[function], tree.first_seen[function]))


class _CallTree:
    def __init__(self, profile: Profile, weight_ns: Callable[[Time], int]) -> None:
        self._weights = {stack: weight_ns(time) for stack, time in profile.with_callees().items()}
        self.whole_ns = max(self._weights.values(), default=0)
        self.first_seen: dict[Function, int] = {}  # a caller is seen before its callees
        self.passed_on_ns: Counter[Function] = Counter()
        self.library_worth_ns: Counter[Function] = Counter()
        self._callees: defaultdict[Stack, list[Stack]] = defaultdict(list)
        pending: list[tuple[Stack, int | None]] = []
        for stack in sorted(self._weights, key=lambda stack: stack.number):
            self.first_seen.setdefault(stack.function, stack.number)
            if not stack.parent:
                pending.append((stack, None))
            elif self._weights[stack] > _LEAST_STACK_SHARE * self.whole_ns:
                self._callees[stack.parent].append(stack)
        while pending:
            pending += self._take_chain(*pending.pop())

    def _take_chain(self, first: Stack, above_ns: int | None) -> list[tuple[Stack, int | None]]:
        """Returns the first frames of the chains below, each with its `above_ns`.

        That is the time of the nearest public library function with a row above. It is None if this chain is
        how the user's code, or a thread, enters the library.
        """
        chain = [first]
        while callee := max(self._callees[chain[-1]], key=self._weights.__getitem__, default=None):
            if self._weights[callee] < _SAME_TIME * self._weights[first]:
                break
            chain.append(callee)
        own = [stack for stack in chain if stack.function.is_own_code()]
        for stack in own:
            if stack.function != own[-1].function or stack.function.name == "<module>":
                self.passed_on_ns[stack.function] += self._weights[stack]
        library = chain[chain.index(own[-1]) + 1 :] if own else chain
        named = _best_named(library, is_entry=bool(own) or above_ns is None)
        if named:
            self.library_worth_ns[named.function] += self._worth_ns(named, None if own else above_ns)
        below: list[tuple[Stack, int | None]] = []
        for stack, following in zip(chain, [*chain[1:], None], strict=True):
            if stack.function.is_own_code():
                above_ns = None
            elif stack is named and (above_ns is None or not _is_private(stack.function)):
                above_ns = self._weights[stack]
            below += [(callee, above_ns) for callee in self._callees[stack] if callee is not following]
        return below

    def _worth_ns(self, stack: Stack, above_ns: int | None) -> int:
        time_ns = self._weights[stack]
        if above_ns is None:
            return time_ns
        # The user did not call it. And if it is most of the row above, it tells little more than that row.
        worth_ns: float = min(time_ns // 2, above_ns - time_ns)
        worth_ns *= _PRIVATE_WORTH if _is_private(stack.function) else 1
        return int(worth_ns * (_IMPORTED_WORTH if stack.importing else 1))


def _best_named(chain: list[Stack], is_entry: bool) -> Stack | None:
    """The first public function. A special method, such as __getitem__, counts if the user called it."""
    named = [stack for stack in chain if stack.parent and not is_wrapper(stack.function)]
    public = [stack for stack in named if not _is_private(stack.function)]
    if is_entry:
        public += [stack for stack in chain[:1] if stack.function.short_name == "__call__"]
    else:
        public.sort(key=lambda stack: stack.function.short_name.startswith("__"))
    return next(iter(public + named), None)


def _is_private(function: Function) -> bool:
    return function.short_name.startswith("_") and not function.short_name.endswith("__")


def is_wrapper(function: Function) -> bool:
    if function.short_name == "run" and _RUNS_A_TARGET.search(function.file):
        return True
    return bool(_WRAPPER_NAME.search(function.name) or _WRAPPER_FILE.search(function.file))
