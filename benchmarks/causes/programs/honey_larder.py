"""Healthy: consumer processes wait on a Condition for jobs that arrive at a slow, intended pace."""

import multiprocessing
import threading
import time

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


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


def jar_honey(condition, waiting, closed, jars):
    while True:
        with condition:
            condition.wait_for(lambda: waiting.value or closed.value)
            if not waiting.value:
                return
            waiting.value -= 1
        mix(150_000, 1)
        with condition:
            jars.value += 1


def main():
    context = multiprocessing.get_context("spawn")
    condition = context.Condition()
    waiting, closed, jars = (context.RawValue("i", 0) for _ in range(3))
    crew = [context.Process(target=jar_honey, args=(condition, waiting, closed, jars)) for _ in range(2)]
    for process in crew:
        process.start()
    with Heartbeat():
        for _ in range(25):
            time.sleep(0.12)
            with condition:
                waiting.value += 1
                condition.notify()
    with condition:
        closed.value = 1
        condition.notify_all()
    for process in crew:
        process.join()
    print(jars.value)


if __name__ == "__main__":
    main()
