"""Healthy: a paced service has a bounded cache that fills to about 60 MB early on and then stays level."""

import functools
import hashlib
import random
import threading
import time
import zlib

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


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


@functools.lru_cache(maxsize=120)
def render_card(number):
    return hashlib.sha256(str(number).encode()).digest() * 16_000


def requests(count):
    rng = random.Random(2)
    start = time.monotonic()
    for number in range(count):
        time.sleep(max(0, start + number * 0.004 - time.monotonic()))
        yield number if number < 120 else rng.randrange(130)


def main():
    with Heartbeat():
        checks = {zlib.crc32(render_card(number)) for number in requests(850)}
    print(len(checks), render_card.cache_info())


if __name__ == "__main__":
    main()
