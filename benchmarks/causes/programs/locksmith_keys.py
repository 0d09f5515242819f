"""Nothing is wrong: two threads compute outside the GIL and keep both cores busy."""

import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


class Keyring:
    def __init__(self):
        self.changed = threading.Condition()
        self.keys = {}

    def cut(self, blank):
        key = hashlib.pbkdf2_hmac("sha256", b"%d" % blank, b"ward", 75_000)
        with self.changed:
            self.keys[blank] = key
            self.changed.notify_all()

    def wait_for(self, count):
        with self.changed:
            self.changed.wait_for(lambda: len(self.keys) == count)


def main():
    ring = Keyring()
    with ThreadPoolExecutor(2) as pool:
        for blank in range(120):
            pool.submit(ring.cut, blank)
        ring.wait_for(120)


if __name__ == "__main__":
    main()
