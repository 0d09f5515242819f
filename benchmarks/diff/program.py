"""python program.py SHAPE LOOPS_PER_MS: a pool's job. The benchmark edits copies of this file.

Work is a count of loops and never a time, so a machine's changing speed shows as it does in real programs.
"""

import hashlib
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

SLOWED = ""  # the function that does a fifth more work
SHAPE, LOOPS_PER_MS = sys.argv[1], float(sys.argv[2])
RECORD = {"id": 7, "tags": ["red", "green"], "point": {"x": 1.5, "y": 2.5}}


def loops(name, ms):
    return range(round(ms * LOOPS_PER_MS * (1.2 if name == SLOWED else 1)))


def parse(ms):
    total = 0
    for number in loops("parse", ms):
        total += number * number % 7


def score(ms):
    total = 0
    for number in loops("score", ms):
        total ^= number + number // 3


def tidy(ms):
    seen = {}
    for number in loops("tidy", ms):
        seen[number & 255] = number


def encode(ms):
    for _ in loops("encode", ms / 120):
        json.loads(json.dumps(RECORD))


def digest(ms):
    for _ in loops("digest", ms / 100):
        hashlib.md5(b"some text, and more text" * 150).digest()


def fetch(ms):
    time.sleep(len(loops("fetch", ms)) / LOOPS_PER_MS / 1000)


def task(stages):
    for function, ms in stages:
        function(ms)


def in_pool(tasks, workers=2, method="fork", chunk=1):
    with multiprocessing.get_context(method).Pool(workers) as pool:
        pool.map(task, tasks, chunk)


def in_executor(tasks, workers=2, method="fork"):
    with ProcessPoolExecutor(workers, multiprocessing.get_context(method)) as pool:
        list(pool.map(task, tasks))


def main():
    if SHAPE == "alone":
        in_pool([[(score, 50)]] * 120)
    elif SHAPE == "largest":
        in_executor([[(parse, 12), (score, 25), (tidy, 13)]] * 130)
    elif SHAPE == "second":
        in_pool([[(parse, 20 + n % 5 * 10), (score, 24), (tidy, 16)] for n in range(90)], 4, "spawn")
    elif SHAPE == "smallest":
        in_pool([[(parse, 70), (encode, 50), (score, 35), (tidy, 50)]] * 36)
    elif SHAPE == "short-calls":
        in_pool([[(parse, 0.3), (score, 0.5), (tidy, 0.2)]] * 7000, chunk=100)
    elif SHAPE == "library":
        in_executor([[(fetch, 30), (encode, 20), (digest, 15), (parse, 15)]] * 120, 3, "forkserver")


if __name__ == "__main__":
    main()
