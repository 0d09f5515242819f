"""Nothing is wrong: a worker fills a bounded buffer early on, and its memory then stays level."""

import collections
import multiprocessing
import time
import zlib

import forksafe_prof

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def grab(number):
    time.sleep(0.008)
    return number.to_bytes(4, "big") * 100_000


def changed(frames):
    return len(frames) > 1 and zlib.crc32(frames[-1]) != zlib.crc32(frames[-2])


def watch(connection):
    frames = collections.deque(maxlen=24)
    events = 0
    for number in range(310):
        forksafe_prof.step()
        frames.append(grab(number))
        events += changed(frames)
    connection.send(events)


def main():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    worker = context.Process(target=watch, args=(theirs,))
    worker.start()
    events = ours.recv()
    worker.join()
    return events


if __name__ == "__main__":
    main()
