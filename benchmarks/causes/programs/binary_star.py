"""Nothing is wrong: two threads compress and hash, both of which release the GIL."""

import bz2
import hashlib
import random
import threading
import zlib
from multiprocessing.pool import ThreadPool

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def make_archiver(volume):
    manifest, lock = {}, threading.Lock()

    def archive(n):
        block = memoryview(volume)[n * 1000 : n * 1000 + 300_000]
        for_web = zlib.compress(block, 6)
        for_tape = bz2.compress(block[:150_000])
        key = hashlib.pbkdf2_hmac("sha256", for_web[:32], b"vault", 35_000)
        with lock:
            manifest[n] = len(for_web), len(for_tape), key.hex()

    return archive, manifest


if __name__ == "__main__":
    archive, manifest = make_archiver(random.Random(1).randbytes(250_000).hex().encode())
    with ThreadPool(2) as pool:
        pool.map(archive, range(100), chunksize=1)
    assert len(manifest) == 100
