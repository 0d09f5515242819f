"""A background thread computes without pause, so the thread that polls waits for the GIL after each
read."""

import multiprocessing as mp
import sys
import threading
import time

EXPECTED = {
    "kinds": ["gil-contention"],
    "functions": ["forecast", "poll_lamps"],
    "words": [],
    "has_fix": True,
}


def forecast():
    return [sum(minute * night % 13 for minute in range(200_000)) for night in range(100)]


def controller(pipe):
    while (lamp := pipe.recv()) is not None:
        time.sleep(0.001)
        pipe.send(lamp % 3 == 0)


def poll_lamps(pipe):
    lit = 0
    for lamp in range(1400):
        pipe.send(lamp)
        lit += pipe.recv()
    pipe.send(None)
    return lit


def main(fixed):
    ours, theirs = mp.Pipe()
    remote = mp.Process(target=controller, args=(theirs,))
    remote.start()
    helper = (mp.Process if fixed else threading.Thread)(target=forecast)
    helper.start()
    assert poll_lamps(ours)
    helper.join()
    remote.join()


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
