"""Planted: two threads take two shelf locks in opposite orders and deadlock."""

import threading
import time

EXPECTED = {"kinds": ["hang"], "functions": ["move_in", "move_out"], "words": [], "has_fix": False}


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


class Cellar:
    def __init__(self):
        self.upper, self.lower = threading.Lock(), threading.Lock()
        self.sacks = 0

    def move_in(self):
        with self.upper:
            time.sleep(0.1)
            with self.lower:
                self.sacks += 1

    def move_out(self):
        with self.lower:
            time.sleep(0.1)
            with self.upper:
                self.sacks -= 1


def main():
    cellar = Cellar()
    cellar.sacks = mix(1_000_000, 1)
    porters = [threading.Thread(target=job, daemon=True) for job in (cellar.move_in, cellar.move_out)]
    deadline = time.monotonic() + 4.2
    with Heartbeat():
        for porter in porters:
            porter.start()
        for porter in porters:
            porter.join(max(0, deadline - time.monotonic()))
    print("porters still out:", sum(porter.is_alive() for porter in porters))


if __name__ == "__main__":
    main()
