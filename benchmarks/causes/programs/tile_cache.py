"""Threads compress map tiles, which needs no GIL, while they hold the cache's lock."""

import functools
import random
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

EXPECTED = {"kinds": ["lock-contention"], "functions": ["store"], "words": [], "has_fix": True}


class Tiles:
    def __init__(self, fixed):
        self.fixed = fixed
        self.lock = threading.Lock()
        self.blobs = {}

    def store(self, key, pixels):
        blob = zlib.compress(pixels) if self.fixed else None
        with self.lock:
            self.blobs[key % 16] = blob or zlib.compress(pixels)


def render(terrain, key):
    return terrain[key:] + terrain[:key]


def serve(tiles, terrain, key):
    tiles.store(key, render(terrain, key))


def main(fixed):
    terrain = bytes(random.Random(1).choices(range(8), k=120_000))
    tiles = Tiles(fixed)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(functools.partial(serve, tiles, terrain), range(190)))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
