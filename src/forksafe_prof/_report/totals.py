"""Chooses the functions for the table of total times.

Most frames of a stack only pass their time on to one callee. A *chain* is a run of such frames, which all
have about the same time. One or two rows stand for it: the user's innermost function in it, and the library
function that this calls.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable

from forksafe_prof._report import frames
from forksafe_prof._report.frames import Function
from forksafe_prof._report.stacks import Profile, Stack, Time

_SAME_TIME = 0.9  # of the time of a chain's first frame
_LEAST_SHARE = 0.01  # for a library's function
_LEAST_STACK_SHARE = 0.0002  # smaller stacks are not looked into
_PASSING_WORTH = 0.05  # of the time of a user's function, where it only passes that on to another of theirs
_IMPORTED_WORTH = 0.1  # of the time of what a library's import calls
# Decorators, dispatchers, and what every thread or process begins with.
_WRAPPER_NAME = re.compile(
    r"<locals>\.\w*(wrap|inner|decorat|new_f|helper)\w*$|<lambda>$|^<module>$|^<built-in (function|method) "
    r"(exec|__import__|run_backward)|(^|\.)(wrapper|wrapped|inner|__call__|\w*_call_impl|_bootstrap\w*)$"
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
    for function, ns in tree.library_worth_ns.items():
        if weights[function] >= _LEAST_SHARE * tree.whole_ns:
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

        That is the time of the library function that stands for the chain above. It is None if this chain is
        how the user's code, or a thread, enters the library.
        """
        chain = [first]
        while callee := max(self._callees[chain[-1]], key=self._weights.__getitem__, default=None):
            if self._weights[callee] < _SAME_TIME * self._weights[first]:
                break
            chain.append(callee)
        own = [stack for stack in chain if stack.function.is_own_code()]
        for stack in own[:-1]:
            if stack.function != own[-1].function:
                self.passed_on_ns[stack.function] += self._weights[stack]
        library = chain[chain.index(own[-1]) + 1 :] if own else chain
        is_entry = bool(own) or above_ns is None
        named = _best_named(library, is_entry)
        if named:
            worth_ns = self._weights[named]
            if not is_entry and above_ns:
                # The user did not call it. And if it is most of the row above, it tells little more than that.
                worth_ns = min(worth_ns // 2, above_ns - worth_ns)
            if named.parent and named.parent.marks & frames.IMPORT and not is_entry:
                worth_ns = int(_IMPORTED_WORTH * worth_ns)
            self.library_worth_ns[named.function] += worth_ns
        below: list[tuple[Stack, int | None]] = []
        for stack, following in zip(chain, [*chain[1:], None], strict=True):
            if stack.function.is_own_code():
                above_ns = None
            elif stack is named:
                above_ns = self._weights[stack]
            below += [(callee, above_ns) for callee in self._callees[stack] if callee is not following]
        return below


def _best_named(chain: list[Stack], is_entry: bool) -> Stack | None:
    """The first that is no wrapper. Inside a library, a public name is better known than a private one."""
    named = [stack for stack in chain if stack.parent and not _is_wrapper(stack.function)]
    public = [] if is_entry else [stack for stack in named if not stack.function.short_name.startswith("_")]
    return next(iter(public or named), None)


def _is_wrapper(function: Function) -> bool:
    if function.short_name == "run" and _RUNS_A_TARGET.search(function.file):
        return True
    return bool(_WRAPPER_NAME.search(function.name) or _WRAPPER_FILE.search(function.file))
