"""A loop with no PyTorch in it takes its input from another process."""

import multiprocessing
import sys
import time

import forksafe_prof

STEPS = 25 if "--planted" in sys.argv else 110


def decode_frame():
    time.sleep(0.06 if "--planted" in sys.argv else 0)


def produce(queue):
    forksafe_prof.set_role("decoder")
    for _ in range(STEPS):
        queue.put(decode_frame())


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    context.Process(target=produce, args=[queue]).start()
    for _ in range(STEPS):
        queue.get()
        time.sleep(0.02)
        forksafe_prof.step()
