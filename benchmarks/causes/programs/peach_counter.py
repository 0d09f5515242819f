"""Planted: refresh_rankings computes in a thread and keeps the GIL from one that makes many short calls."""

import contextlib
import logging
import logging.handlers
import multiprocessing
import queue
import socket
import sys
import tempfile
import threading
import time

EXPECTED = {
    "kinds": ["gil-contention"],
    "functions": ["refresh_rankings", "mix"],
    "words": [],
    "has_fix": True,
}


def mix(rounds, seed):
    value = seed
    for n in range(rounds):
        value = (value * 31 + n) % 1_000_003
    return value


@contextlib.contextmanager
def logging_service():
    records = queue.Queue()
    log = logging.getLogger("kitchen")
    log.setLevel(logging.INFO)
    log.addHandler(logging.handlers.QueueHandler(records))
    with tempfile.TemporaryFile("w") as sink:
        listener = logging.handlers.QueueListener(records, logging.StreamHandler(sink))
        listener.start()
        try:
            yield log
        finally:
            listener.stop()


def refresh_rankings(stop):
    score = 0
    while not stop.is_set():
        score = mix(200_000, score)


def serve_tickets(count):
    near, far = socket.socketpair()
    served = 0
    with near, far:
        for ticket in range(count):
            time.sleep(0.001)
            near.sendall(b"%08d" % ticket)
            served += int(far.recv(8)) == ticket
    return served


def main(fixed):
    context = multiprocessing.get_context("fork")
    stop = context.Event() if fixed else threading.Event()
    ranker = (context.Process if fixed else threading.Thread)(target=refresh_rankings, args=(stop,))
    ranker.start()
    try:
        with logging_service() as log:
            served = 0
            for shift in range(8):
                served += serve_tickets(50)
                log.info("shift %d done", shift)
    finally:
        stop.set()
        ranker.join()
    print(served)


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
