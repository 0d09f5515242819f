"""Nothing is wrong: two threads compute side by side in calls that release the GIL."""

import functools
import hashlib
import random
import zlib
from concurrent.futures import ThreadPoolExecutor

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def shrink(document):
    return zlib.compress(document, 1)


def fingerprint(document):
    return hashlib.pbkdf2_hmac("sha256", document[:64], b"vault", 25_000)


def check(blob, document):
    return hashlib.sha512(zlib.decompress(blob)).digest() == hashlib.sha512(document).digest()


def deposit(template, number):
    document = number.to_bytes(4, "big") + template
    return fingerprint(document), check(shrink(document), document)


def main():
    template = bytes(random.Random(0).choices(b"abcdefgh", k=100_000)) * 6
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(functools.partial(deposit, template), range(230)))


if __name__ == "__main__":
    main()
