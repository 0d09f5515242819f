"""Healthy: two threads compress and hash outside the GIL, and share a lock only for a quick tally."""

import gzip
import hashlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


class Archive:
    def __init__(self):
        self.lock = threading.Lock()
        self.index = {}
        self.scan = bytes(random.Random(5).choices(range(48), k=600_000))

    def pack(self, data):
        return gzip.compress(data, 4)

    def seal(self, packed):
        return hashlib.pbkdf2_hmac("sha256", packed, b"dock", 60_000)

    def verify(self, packed, data):
        return gzip.decompress(packed) == data

    def add(self, number):
        data = b"%d" % number + self.scan
        packed = self.pack(data)
        entry = self.seal(packed), self.verify(packed, data)
        with self.lock:
            self.index[number] = entry
        return len(packed)


if __name__ == "__main__":
    archive = Archive()
    with ThreadPoolExecutor(2) as pool:
        print(sum(pool.map(archive.add, range(140))), len(archive.index))
