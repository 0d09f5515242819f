"""Planted: a full collection after every query walks a large, long-lived index each time."""

import gc
import sys
import threading
import time

EXPECTED = {
    "kinds": ["garbage-collection"],
    "functions": ["answer_query", "clear_table"],
    "words": [],
    "has_fix": True,
}


def mix(rounds, seed):
    value = seed
    for n in range(rounds):
        value = (value * 31 + n) % 1_000_003
    return value


class Heartbeat(threading.Thread):
    def __init__(self):
        super().__init__(name="heartbeat", daemon=True)
        self.finished = threading.Event()
        self.last_seen = time.time()

    def run(self):
        while not self.finished.wait(0.25):
            self.last_seen = time.time()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc):
        self.finished.set()
        self.join()


class Entry:
    def __init__(self, number):
        self.number = number
        self.tags = [number % 7, number % 11]


def build_index():
    return [Entry(number) for number in range(200_000)]


def clear_table(scratch):
    scratch.clear()
    gc.collect()


def answer_query(index, query):
    scratch = [entry.tags[0] for entry in index[query::200]]
    answer = mix(50_000, sum(scratch))
    clear_table(scratch)
    return answer


def main(fixed):
    index = build_index()
    if fixed:
        gc.freeze()
    with Heartbeat():
        print(sum(answer_query(index, query) for query in range(110)))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
