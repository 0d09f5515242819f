"""The stacks of a thinned segment. A sampler numbers its own anew now and then; here each has one number."""

from collections.abc import Iterable, Iterator
from itertools import starmap

from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.segments import Record

_ROWS_IN_A_RECORD = 4096

Node = tuple[int, int, int]  # parent, function, line


def in_records(kind: int, thread: int, time_ns: int, rows: list[bytes]) -> Iterator[Record]:
    for start in range(0, len(rows), _ROWS_IN_A_RECORD):
        yield kind, thread, time_ns, b"".join(rows[start : start + _ROWS_IN_A_RECORD])


class StackTree:
    """Numbers count up in the order of these tables. Node 0 is the empty stack, and function 0 is none."""

    def __init__(self) -> None:
        self.numbers: dict[Node, int] = {(-1, 0, 0): 0}
        self.functions: dict[bytes, int] = {b"": 0}  # by the body of a frame's record, less its id

    def records(self, used: Iterable[int], time_ns: int) -> Iterator[Record]:
        """The definitions of these nodes and of their callers."""
        nodes, needed = list(self.numbers), {0}
        for number in used:
            while number not in needed:
                needed.add(number)
                number = nodes[number][0]
        rows = [(number, *nodes[number]) for number in sorted(needed)[1:]]
        functions = {row[2] for row in rows} - {0}
        for body, number in self.functions.items():
            if number in functions:
                yield layout.FRAME, 0, time_ns, bodies.U32.pack(number) + body
        yield from in_records(layout.NODES, 0, time_ns, list(starmap(bodies.NODE.pack, rows)))


class Definitions:
    """The frames and nodes that a sampler has defined since it last began anew."""

    def __init__(self, tree: StackTree) -> None:
        self._tree = tree
        self._frame_bodies: list[bytes] = []
        self._node_bodies: list[bytes] = []
        self._functions = {0: 0}  # these two lead from the sampler's numbers to the tree's
        self.nodes = {0: 0}

    def add_frame(self, body: bytes) -> None:
        key, functions = bodies.FRAME.unpack_from(body)[0], self._tree.functions
        self._functions[key] = functions.setdefault(body[bodies.U32.size :], len(functions))
        self._frame_bodies.append(body)

    def add_nodes(self, body: bytes) -> None:
        nodes, functions, numbers = self.nodes, self._functions, self._tree.numbers
        for key, parent, function, line in bodies.NODE.iter_unpack(body):
            nodes[key] = numbers.setdefault((nodes[parent], functions[function], line), len(numbers))
        self._node_bodies.append(body)

    def records(self, time_ns: int) -> Iterator[Record]:
        """All of them, since the sampler will not define them again."""
        for body in self._frame_bodies:
            yield layout.FRAME, 0, time_ns, body
        yield from in_records(layout.NODES, 0, time_ns, self._node_bodies)
