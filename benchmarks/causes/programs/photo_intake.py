"""The middle one of three processes in a pipeline is much slower than the others."""

import hashlib
import multiprocessing
import random
import sys
import zlib

EXPECTED = {"kinds": ["slow-stage"], "functions": ["adjust", "tone"], "words": [], "has_fix": True}


def capture(outbox):
    rng = random.Random(1)
    for _ in range(200):
        outbox.put(rng.randbytes(80_000))
    outbox.put(None)


def tone(pixels):
    return bytes(int(255 * (value / 255) ** 0.8) for value in pixels)


def adjust(inbox, outbox, fixed):
    table = tone(range(256))
    while (pixels := inbox.get()) is not None:
        outbox.put(pixels.translate(table) if fixed else tone(pixels))
    outbox.put(None)


def catalogue(inbox):
    index = {}
    while (pixels := inbox.get()) is not None:
        index[hashlib.sha256(pixels).hexdigest()] = len(zlib.compress(pixels[:20_000], 1))


def main(fixed):
    context = multiprocessing.get_context("fork")
    raw, ready = context.Queue(4), context.Queue(4)
    stages = [
        context.Process(target=capture, args=(raw,)),
        context.Process(target=adjust, args=(raw, ready, fixed)),
        context.Process(target=catalogue, args=(ready,)),
    ]
    for stage in stages:
        stage.start()
    for stage in stages:
        stage.join()


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
