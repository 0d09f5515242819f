"""Healthy: a stepping loop is fed by a prefetching process that easily keeps up."""

import multiprocessing
import threading
import time

try:
    import forksafe_prof
except ImportError:
    forksafe_prof = None

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def mark_step():
    if forksafe_prof is not None:
        forksafe_prof.step()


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


def fill_hopper(hopper):
    for sack in range(180):
        time.sleep(0.002)
        hopper.put([mix(2000, sack + n) for n in range(8)])
    hopper.put(None)


def turn_stone(model, sack):
    return mix(200_000, model + sum(sack))


def main():
    context = multiprocessing.get_context("fork")
    hopper = context.Queue(6)
    feeder = context.Process(target=fill_hopper, args=(hopper,))
    feeder.start()
    model = 0
    with Heartbeat():
        for sack in iter(hopper.get, None):
            model = turn_stone(model, sack)
            mark_step()
    feeder.join()
    print(model)


if __name__ == "__main__":
    main()
