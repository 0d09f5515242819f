"""Of three workers in lockstep, one reads from a slow disk."""

import multiprocessing
import sys
import time

import forksafe_prof


def read_tile(number):
    time.sleep((0.16 if number == 2 else 0.002) if "--planted" in sys.argv else 0.04)


def relax():
    time.sleep(0.04)


def solve(number, barrier):
    forksafe_prof.set_role(f"solver {number}")
    for _ in range(15):
        read_tile(number)
        relax()
        barrier.wait()
        forksafe_prof.step()


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(3)
    workers = [context.Process(target=solve, args=[number, barrier]) for number in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
