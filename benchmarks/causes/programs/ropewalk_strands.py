"""Nothing is wrong: three stages in processes take equal time for each item."""

import multiprocessing as mp
import time

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def hackle(yarn):
    time.sleep(0.015)
    return yarn + 1


def twist(yarn):
    time.sleep(0.015)
    return yarn * 3


def lay(yarn):
    time.sleep(0.015)
    return yarn // 2


def stage(function, source, sink):
    for item in iter(source.get, None):
        sink.put(function(item))
    sink.put(None)


def main():
    queues = [mp.Queue(), mp.Queue(4), mp.Queue(4), mp.Queue()]
    workers = [
        mp.Process(target=stage, args=(f, *queues[i : i + 2])) for i, f in enumerate([hackle, twist, lay])
    ]
    for worker in workers:
        worker.start()
    for yarn in [*range(170), None]:
        queues[0].put(yarn)
    assert len(list(iter(queues[-1].get, None))) == 170
    for worker in workers:
        worker.join()


if __name__ == "__main__":
    main()
