"""Which roles and functions of two runs are the same, although pids, folders and lines differ."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product

from forksafe_prof._report import model
from forksafe_prof._report.diff.runs import Run
from forksafe_prof._report.frames import Function
from forksafe_prof._report.model import Process

_START_METHOD = re.compile(r"(ForkServer|Fork|Spawn)(?=PoolWorker|Process)|^rank \* / ")
_LEAST_ALIKE = 0.3
_MOST_PAIRS = 10_000  # to be weighed against one another


@dataclass(eq=False)
class RolePair:
    before: list[Process]
    after: list[Process]

    @property
    def name(self) -> str:
        return model.name_of_family(self.after or self.before)


def match_roles(before: Run, after: Run) -> list[RolePair]:
    """By name; then by the user's functions that they run; then the main processes, whatever their names."""
    old, new = _families(before), _families(after)
    pairs = [RolePair(old.pop(name), new.pop(name)) for name in list(new) if name in old]
    if 0 < len(old) * len(new) <= _MOST_PAIRS:
        old_names, new_names = ({name: _own_names(it) for name, it in side.items()} for side in (old, new))

        def likeness(one: str, other: str) -> float:
            are_main = before.has_loop(old[one]), after.has_loop(new[other])
            shared, either = old_names[one] & new_names[other], old_names[one] | new_names[other]
            return all(are_main) + len(shared) / max(len(either), 1) if are_main[0] == are_main[1] else 0

        for alike, one, other in sorted(
            ((likeness(*pair), *pair) for pair in product(old, new)), reverse=True
        ):
            if alike >= _LEAST_ALIKE and one in old and other in new:
                pairs.append(RolePair(old.pop(one), new.pop(other)))
    return pairs + [RolePair(it, []) for it in old.values()] + [RolePair([], it) for it in new.values()]


def _families(run: Run) -> dict[str, list[Process]]:
    found = defaultdict(list)
    for process in run.processes:
        found[_START_METHOD.sub("", process.family)].append(process)
    return dict(found)


def _own_names(processes: list[Process]) -> set[str]:
    stacks = {
        stack for process in processes for thread in process.threads for stack in thread.profile().times
    }
    return {stack.own.name for stack in stacks if stack.own}


class Functions:
    """Gives each function of either run the one that stands for it in both: AFTER's, if that has it."""

    def __init__(self, before: Run, after: Run) -> None:
        old, new = (_by_name(stack.function for stack in run.job.stacks.all) for run in (before, after))
        self.after = {(name, file): it for name, files in new.items() for file, it in files.items()}
        self.before = {(name, file): it for name, files in old.items() for file, it in files.items()}
        for name in old.keys() & new.keys():
            for one, other in _match_files(old[name], new[name]):
                self.before[name, one] = new[name][other]


def _by_name(functions: Iterable[Function]) -> dict[str, dict[str, Function]]:
    """Then by file. Functions that differ only in their lines, as lambdas do, are one."""
    found: defaultdict[str, dict[str, Function]] = defaultdict(dict)
    for function in functions:
        found[function.name].setdefault(function.file, function)
    return found


def _match_files(old: dict[str, Function], new: dict[str, Function]) -> list[tuple[str, str]]:
    """Of the files that have a function of one name, those whose paths end most alike go together."""
    pairs = [(file, file) for file in old if file in new]
    left, right = old.keys() - new.keys(), new.keys() - old.keys()
    by_base = defaultdict(list)
    for file in right:
        by_base[os.path.basename(file)].append(file)
    candidates = [
        (one, other)
        for one in left
        for other in by_base[os.path.basename(one)][: _MOST_PAIRS // len(left) + 1]
    ]
    for one, other in sorted(candidates, key=lambda pair: (-_shared_ending(*pair), pair)):
        if one in left and other in right:
            pairs.append((one, other))
            left, right = left - {one}, right - {other}
    # A script was renamed, or the function moved to another file.
    own_left, own_right = (
        [f for f in left if old[f].is_own_code()],
        [f for f in right if new[f].is_own_code()],
    )
    return pairs + ([(own_left[0], own_right[0])] if len(own_left) == len(own_right) == 1 else [])


def _shared_ending(one: str, other: str) -> int:
    return len(os.path.commonprefix([one.split("/")[::-1], other.split("/")[::-1]]))
