"""Healthy: a mostly idle service runs short periodic jobs from sched and a Timer."""

import contextlib
import logging
import logging.handlers
import queue
import sched
import signal
import sqlite3
import sys
import tempfile
import threading

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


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


def install_signals():
    def report(number, frame):
        print("status: running in", frame.f_code.co_name, file=sys.stderr)

    signal.signal(signal.SIGUSR1, report)


def read_probe(database, tick):
    with database:
        database.execute("insert into readings values (?, ?)", (tick, mix(30_000, tick) % 100))


def main():
    install_signals()
    with logging_service() as log, contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table readings (tick, degrees)")
        reminders = [threading.Timer(0.9 * n, log.info, ("reminder %d", n)) for n in (1, 2, 3)]
        for reminder in reminders:
            reminder.start()
        agenda = sched.scheduler()
        for tick in range(16):
            agenda.enter(0.2 * tick, 1, read_probe, (database, tick))
        agenda.run()
        for reminder in reminders:
            reminder.join()
        print(database.execute("select count(*), avg(degrees) from readings").fetchone())


if __name__ == "__main__":
    main()
