"""Planted: a worker keeps every raw sample in its history for good and grows by about 400 MB."""

import contextlib
import multiprocessing
import threading
import time

EXPECTED = {
    "kinds": ["memory-growth"],
    "functions": ["note_sample", "taste_batch"],
    "words": [],
    "has_fix": False,
}


def mix(rounds, seed):
    value = seed
    for n in range(rounds):
        value = (value * 31 + n) % 1_000_003
    return value


@contextlib.contextmanager
def metrics(gauge):
    stop, readings = threading.Event(), []

    def poll():
        while not stop.wait(0.2):
            readings.append(gauge())

    thread = threading.Thread(target=poll, name="metrics", daemon=True)
    thread.start()
    try:
        yield readings
    finally:
        stop.set()
        thread.join()


class Taster:
    def __init__(self):
        self.history = []

    def note_sample(self, number):
        raw = bytes([number % 251 + 1]) * 1_000_000
        self.history.append((number, raw))
        return raw[0]

    def taste_batch(self, number):
        time.sleep(0.004)
        return mix(30_000, self.note_sample(number))


def tasting_room(connection):
    taster = Taster()
    for number in iter(connection.recv, None):
        connection.send(taster.taste_batch(number))


def main():
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    room = context.Process(target=tasting_room, args=(far,))
    room.start()
    scores = []
    with metrics(lambda: len(scores)):
        for number in range(400):
            near.send(number)
            scores.append(near.recv())
    near.send(None)
    room.join()
    print(max(scores))


if __name__ == "__main__":
    main()
