"""Planted: the middle of three thread stages, all run by one generic class, is far slower than the rest."""

import json
import queue
import sqlite3
import sys
import threading
import time

EXPECTED = {"kinds": ["slow-stage"], "functions": ["locate"], "words": [], "has_fix": True}

END = object()


class Stage(threading.Thread):
    def __init__(self, function, inbox, outbox):
        super().__init__()
        self.function, self.inbox, self.outbox = function, inbox, outbox

    def run(self):
        for item in iter(self.inbox.get, END):
            self.outbox.put(self.function(item))
        self.inbox.put(END)


def decode(line):
    time.sleep(0.001)
    return json.loads(line)


def locate(record):
    time.sleep(0.014)  # stands for a geocoding service
    return record | {"bay": record["box"] % 40}


def tabulate(record):
    return record["box"], record["bay"]


def feed(boxes, crews):
    for number in range(220):
        boxes[0].put(json.dumps({"box": number}))
    for box, crew in zip(boxes, crews, strict=False):
        box.put(END)
        for thread in crew:
            thread.join()
    boxes[-1].put(END)


def main():
    plan = [(decode, 1), (locate, 6 if sys.argv[1:] == ["fixed"] else 1), (tabulate, 1)]
    boxes = [queue.Queue(8) for _ in range(4)]
    crews = [[Stage(f, boxes[i], boxes[i + 1]) for _ in range(n)] for i, (f, n) in enumerate(plan)]
    for crew in crews:
        for thread in crew:
            thread.start()
    feeder = threading.Thread(target=feed, args=(boxes, crews))
    feeder.start()
    db = sqlite3.connect(":memory:")
    db.execute("create table stow (box, bay)")
    while (row := boxes[-1].get()) is not END:
        db.execute("insert into stow values (?, ?)", row)
    feeder.join()
    print(db.execute("select count(*), sum(bay) from stow").fetchone())
    db.close()


if __name__ == "__main__":
    main()
