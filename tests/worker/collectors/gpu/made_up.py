"""Spools with spans, operators and GPU records at chosen times, in microseconds."""

import struct
from collections import defaultdict
from itertools import count

from forksafe_prof._base.fields import pack_fields
from forksafe_prof._export.export import finish
from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.observed import Observed
from tests.support import ROOT

_START_NS = 10**9


def _ns(time_us):
    return _START_NS + round(1000 * time_us)


def _text(text):
    return bodies.U32.pack(len(text)) + text.encode()


def _record(kind, thread, time_ns, body):
    body += bytes(-len(body) % 8)
    return layout.RECORD.pack((layout.RECORD.size + len(body)) << 8 | kind, thread, time_ns) + body


class Process:
    def __init__(self, pid):
        self.pid = pid
        self.gpu = []  # records, in the order of the spool
        self._spans, self._batches, self._names = [], defaultdict(list), {}
        self._keys, self._correlations = count(1), count(1)
        self._fields = {"role": "made up"}

    def note(self, name, text):
        self._fields[name] = text

    def span(self, name, start, end=None, thread=0, task=0):
        key, thread = next(self._keys), thread or self.pid
        begin = bodies.SPAN_BEGIN.pack(key, task, 0, 0) + _text(name)
        self._spans.append((start, _record(layout.SPAN_BEGIN, thread, _ns(start), begin)))
        if end is not None:
            self._spans.append((end, _record(layout.SPAN_END, thread, _ns(end), bodies.U64.pack(key))))

    def operator(self, name, start, end, torch_thread=0, flags=0, batch=0):
        self._batches[batch].append((_ns(end), -_ns(start), name, torch_thread, flags))

    def launch(self, kernel, start, length=4, thread=0, call="cudaLaunchKernel", graph=0):
        """Launches are numbered in the order in which they are added. With no `kernel`, only the call."""
        correlation = next(self._correlations)
        body = struct.pack("<QQQIHH", _ns(start), _ns(start + length), self._key(call), correlation, 1, 5)
        self.gpu.append(_record(layout.GPU_CALL, thread or self.pid, _START_NS, body))
        if kernel:
            work = struct.pack("<QQQIIIII4x", _ns(start + 1), _ns(start + 2), 0, 0, 1, 7, correlation, graph)
            body = work + struct.pack("<Q8I", self._key(kernel), *[1] * 8)
            self.gpu.append(_record(layout.GPU_KERNEL, 0, _START_NS, body))

    def _key(self, name):
        return self._names.setdefault(name, len(self._names) + 1)

    def _operator_records(self):
        for _, batch in sorted(self._batches.items()):
            texts = {}
            rows = [
                layout.OPERATOR.pack(-start, end, texts.setdefault(name, len(texts) + 1), 0, *rest)
                for end, start, name, *rest in sorted(batch)
            ]
            table = pack_fields({str(key): name for name, key in texts.items()})
            yield _record(layout.OPERATORS, 0, _START_NS, bodies.U64.pack(len(rows)) + b"".join(rows) + table)

    def save(self, spool, end):
        first = _record(layout.PROCESS, self.pid, _START_NS, pack_fields(self._fields))
        last = _record(layout.INSTANT, self.pid, _ns(end), bytes(8) + _text("end"))
        spans = [record for _, record in sorted(self._spans, key=lambda pair: pair[0])]
        names = [
            _record(layout.GPU_NAME, 0, _START_NS, bodies.U64.pack(key) + _text(name))
            for name, key in self._names.items()
        ]
        writers = [first, *spans, last], list(self._operator_records()), names + self.gpu
        for writer, records in enumerate(writers):
            for sequence, at in enumerate(range(0, len(records), 50)):
                data = b"".join(records[at : at + 50])
                about = (
                    layout.SEGMENT.size,
                    self.pid,
                    1,
                    1,
                    1,
                    layout.SEGMENT.size + len(data),
                    writer,
                    sequence,
                )
                header = layout.SEGMENT.pack(layout.SEGMENT_MAGIC, layout.VERSION, 1, *about, 0, 0)
                (spool / f"{self.pid}-1-{writer}-{sequence}.seg").write_bytes(header + data)


def make_spool(spool, processes, end=10_000):
    spool.mkdir()
    text = pack_fields(Capture(str(ROOT / "tests/samples/spool-v1")).fields)
    sizes = 2**30, 0, 0, 0, len(text), 0, 0
    header = layout.CONTROL.pack(layout.CONTROL_MAGIC, layout.VERSION, 1, _START_NS, _ns(end), 0, *sizes)
    (spool / "control").write_bytes(header + bytes(layout.LOSS_SLOT.size) + text)
    for process in processes:
        process.save(spool, end)


def export(spool, path):
    finish(Capture(str(spool)), Observed.load(str(spool)), str(path), keeps_spool=True)
