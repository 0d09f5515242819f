"""A thread's time by stack and wait, over all its samples in the coarse stretch."""

import random
from collections.abc import Iterable, Sequence

from forksafe_prof._thinning.stack_tree import Node

Key = tuple[int, int, int]  # node, wait, flags
Totals = dict[Key, list[int]]  # wall time; then CPU and native time, both times `layout.WHOLE_SHARE`


def add(totals: Totals, more: Iterable[tuple[Key, list[int]]]) -> None:
    for key, sums in more:
        known = totals.get(key)
        totals[key] = [a + b for a, b in zip(known, sums, strict=True)] if known else sums


def limit(threads: Sequence[Totals], most_rows: int, nodes: Sequence[Node]) -> None:
    """If there are more rows than that, the rarest stacks give their time to one another.

    They are taken in bundles. One of each bundle gets its time, with a chance in proportion to its own. So
    no function gains or loses on average, and a thread's time in each wait stays exact. A bundle has stacks
    that end in the same function and line if it can, which keeps self times all but exact.
    """
    walls_ns = sorted(sums[0] for totals in threads for sums in totals.values())
    if len(walls_ns) <= most_rows:
        return
    rest_ns, bundles = sum(walls_ns), max(most_rows * 3 // 4, 1)
    chance = random.Random(rest_ns)
    while bundles > 1 and walls_ns[-1] * bundles >= rest_ns:  # these keep a row to themselves
        rest_ns, bundles = rest_ns - walls_ns.pop(), bundles - 1
    for totals in threads:
        rare = [key for key, sums in totals.items() if sums[0] * bundles < rest_ns]
        rare.sort(key=lambda key: (key[1:], nodes[key[0]][1:], key[0]))
        bundle: list[Key] = []
        bundle_ns = 0
        for key in rare:
            if bundle and (bundle_ns * bundles >= rest_ns or key[1:] != bundle[0][1:]):
                _merge(totals, bundle, chance)
                bundle, bundle_ns = [], 0
            bundle.append(key)
            bundle_ns += totals[key][0]
        if bundle:
            _merge(totals, bundle, chance)


def _merge(totals: Totals, bundle: list[Key], chance: random.Random) -> None:
    rows = [totals.pop(key) for key in bundle]
    (chosen,) = chance.choices(bundle, [row[0] for row in rows])
    totals[chosen] = [sum(column) for column in zip(*rows, strict=True)]
