"""Planted: forked workers read a big inherited list, and reference counts copy its pages into each."""

import multiprocessing as mp
import zlib

EXPECTED = {
    "kinds": ["memory-growth"],
    "functions": ["check_waybills"],
    "words": ["copy-on-write"],
    "has_fix": False,
}

WAYBILLS = []
COUNT, BLOCK = 450_000, 5000


def load_waybills():
    WAYBILLS.extend(b"%010d" % number * 32 for number in range(COUNT))


def check_waybills(salt, pipe):
    odd = 0
    for start in range(0, COUNT, BLOCK):
        for waybill in WAYBILLS[start : start + BLOCK]:
            seal = salt
            for _ in range(22):
                seal = zlib.crc32(waybill, seal)
            odd += seal & 1
    pipe.send(odd)


def main():
    load_waybills()
    context = mp.get_context("fork")
    checkers = []
    for salt in (1, 2):
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=check_waybills, args=(salt, sender))
        process.start()
        checkers.append((process, receiver))
    for process, receiver in checkers:
        print(receiver.recv())
        process.join()


if __name__ == "__main__":
    main()
