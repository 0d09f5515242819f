"""Nothing is wrong: the two processes of a pipeline take the same time for each clip."""

import multiprocessing
import random
import zlib

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def remove_hiss(samples):
    level, out = 0, bytearray()
    for sample in samples:
        level = (level * 3 + sample) // 4
        out.append(level)
    return bytes(out)


def soften(samples):
    level, out = 0, bytearray()
    for sample in samples:
        level = (level * 2 + sample) // 3
        out.append(level)
    return bytes(out)


def studio(outbox):
    rng = random.Random(0)
    for _ in range(680):
        outbox.put(remove_hiss(rng.randbytes(50_000)))
    outbox.put(None)


def transmitter(inbox):
    checksum = 0
    while (clip := inbox.get()) is not None:
        checksum = zlib.crc32(soften(clip), checksum)


def main():
    context = multiprocessing.get_context("fork")
    clips = context.Queue(32)
    stages = [context.Process(target=target, args=(clips,)) for target in (studio, transmitter)]
    for stage in stages:
        stage.start()
    for stage in stages:
        stage.join()


if __name__ == "__main__":
    main()
