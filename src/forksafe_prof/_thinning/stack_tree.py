"""The stacks of a thinned segment. A sampler numbers its own anew now and then; here each has one number."""

from collections.abc import Iterable, Iterator
from itertools import starmap

from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.segments import Record

_MOST_DEPTH = 4096
_ROWS_IN_A_RECORD = 4096

Node = tuple[int, int, int]  # parent, function, line


class StackTree:
    """Node 0 is the empty stack, and a node's number is above its parent's."""

    def __init__(self) -> None:
        self.nodes: list[Node] = [(0, 0, 0)]
        self._numbers: dict[Node, int] = {}
        self._functions: dict[bytes, int] = {}  # by the body of a frame's record, less its id

    def function(self, body: bytes) -> int:
        return self._functions.setdefault(body[bodies.U32.size :], len(self._functions) + 1)

    def node(self, node: Node) -> int:
        number = self._numbers.setdefault(node, len(self.nodes))
        if number == len(self.nodes):
            self.nodes.append(node)
        return number

    def records(self, used: Iterable[int], time_ns: int) -> Iterator[Record]:
        """The definitions of these nodes and of their callers."""
        nodes, needed = self.nodes, {0}
        for number in used:
            while number not in needed:
                needed.add(number)
                number = nodes[number][0]
        rows = [(number, *nodes[number]) for number in sorted(needed)[1:]]
        functions = {row[2] for row in rows}
        for body, number in self._functions.items():
            if number in functions:
                yield layout.FRAME, 0, time_ns, bodies.U32.pack(number) + body
        for start in range(0, len(rows), _ROWS_IN_A_RECORD):
            packed = starmap(bodies.NODE.pack, rows[start : start + _ROWS_IN_A_RECORD])
            yield layout.NODES, 0, time_ns, b"".join(packed)


class Definitions:
    """The frames and nodes that a sampler has defined since it last began anew."""

    def __init__(self, tree: StackTree) -> None:
        self._tree = tree
        self._frames: dict[int, bytes] = {}
        self._functions = {0: 0}  # from the sampler's numbers to the tree's
        self._rows: dict[int, tuple[int, int, int, int]] = {}
        self.in_tree = {0: 0}  # likewise for nodes, as far as `number_of` has been asked

    def add_frame(self, body: bytes) -> None:
        key = bodies.FRAME.unpack_from(body)[0]
        self._frames[key], self._functions[key] = body, self._tree.function(body)

    def add_nodes(self, body: bytes) -> None:
        self._rows.update({row[0]: row for row in bodies.NODE.iter_unpack(body)})

    def number_of(self, key: int) -> int:
        """The tree's number for one of the sampler's nodes."""
        known = self.in_tree
        unknown: list[tuple[int, int, int, int]] = []
        while (number := known.get(key)) is None:
            if len(unknown) == _MOST_DEPTH:
                raise ValueError("a stack has no outermost frame")
            unknown.append(row := self._rows[key])
            key = row[1]
        for key, _, function, line in reversed(unknown):
            number = known[key] = self._tree.node((number, self._functions[function], line))
        return number

    def records(self, time_ns: int) -> Iterator[Record]:
        """All of them, since the sampler will not define them again."""
        for body in self._frames.values():
            yield layout.FRAME, 0, time_ns, body
        rows = [row for row in self._rows.values() if row[2] in self._functions]
        for start in range(0, len(rows), _ROWS_IN_A_RECORD):
            packed = starmap(bodies.NODE.pack, rows[start : start + _ROWS_IN_A_RECORD])
            yield layout.NODES, 0, time_ns, b"".join(packed)
