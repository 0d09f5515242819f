"""One of three threads is late at every barrier."""

import sys
import threading
import time

EXPECTED = {"kinds": ["straggler"], "functions": ["read_border"], "words": [], "has_fix": True}


def read_border(seconds):
    time.sleep(seconds)


def solve(barrier, delay):
    for _ in range(50):
        time.sleep(0.01)
        read_border(delay)
        barrier.wait()


def main(fixed):
    barrier = threading.Barrier(3)
    solvers = [
        threading.Thread(target=solve, args=(barrier, delay)) for delay in (0, 0, 0 if fixed else 0.05)
    ]
    for solver in solvers:
        solver.start()
    for solver in solvers:
        solver.join()


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
