"""The middle one of three processes, joined by bounded queues, sets the pace."""

import functools
import multiprocessing as mp
import sys
import time

EXPECTED = {"kinds": ["slow-stage"], "functions": ["mill"], "words": [], "has_fix": True}


def scour(bolt):
    time.sleep(0.004)
    return bolt


def mill(bolt, passes):
    return sum(i * bolt % 7 for i in range(passes))


def tenter(bolt):
    time.sleep(0.005)


def stage(function, source, sink):
    for item in iter(source.get, None):
        result = function(item)
        if sink is not None:
            sink.put(result)
    if sink is not None:
        sink.put(None)


def main(fixed):
    functions = [scour, functools.partial(mill, passes=1000 if fixed else 350_000), tenter]
    queues = [mp.Queue(4), mp.Queue(4), mp.Queue(4), None]
    workers = [mp.Process(target=stage, args=(f, *queues[i : i + 2])) for i, f in enumerate(functions)]
    for worker in workers:
        worker.start()
    for bolt in [*range(120), None]:
        queues[0].put(bolt)
    for worker in workers:
        worker.join()


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
