"""Nothing is wrong: a thread reads ahead, and the steps never wait for it."""

import hashlib
import queue
import random
import threading
import time
import zlib

import forksafe_prof

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


class Reader(threading.Thread):
    def __init__(self, count):
        super().__init__(daemon=True)
        self.count, self.ready = count, queue.Queue(4)

    def run(self):
        for bar in range(self.count):
            time.sleep(0.004)
            self.ready.put(random.Random(bar).randbytes(400_000))


def punch(bar):
    return zlib.compress(bar)


def proof(holes):
    return hashlib.pbkdf2_hmac("sha256", holes[:64], b"roll", 30_000)


def main():
    reader = Reader(90)
    reader.start()
    for _ in range(reader.count):
        forksafe_prof.step()
        proof(punch(reader.ready.get()))
    reader.join()


if __name__ == "__main__":
    main()
