"""Planted: the parent joins a child before reading its pipe, so the child is stuck sending a big result."""

import contextlib
import logging
import logging.handlers
import multiprocessing
import queue
import signal
import tempfile

EXPECTED = {"kinds": ["hang"], "functions": ["gather_weights", "weigh_rows"], "words": [], "has_fix": False}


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


class Overdue(Exception):
    pass


@contextlib.contextmanager
def time_limit(seconds):
    def expire(number, frame):
        raise Overdue

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def weigh_rows(connection):
    base = mix(1_000_000, 5)
    connection.send([base + row for row in range(400_000)])


def gather_weights(process, connection):
    process.join()
    return connection.recv()


def main():
    context = multiprocessing.get_context("fork")
    near, far = context.Pipe(duplex=False)
    process = context.Process(target=weigh_rows, args=(far,))
    process.start()
    with logging_service() as log:
        log.info("weighing")
        try:
            with time_limit(4.3):
                print(len(gather_weights(process, near)))
        except Overdue:
            print("gave up")
        finally:
            process.terminate()
            process.join()


if __name__ == "__main__":
    main()
