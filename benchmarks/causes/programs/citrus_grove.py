"""Planted: one plot is far larger than the rest and comes last, so one worker finishes alone."""

import contextlib
import logging
import logging.handlers
import multiprocessing
import queue
import sys
import tempfile

EXPECTED = {"kinds": ["pool-uneven"], "functions": ["count_plot"], "words": [], "has_fix": True}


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


def count_plot(bounds):
    total = 0
    for tree in range(*bounds):
        total += tree * tree % 7
    return total


def plan_plots(fixed):
    plots = [(n * 300_000, (n + 1) * 300_000) for n in range(24)]
    if fixed:
        return plots + [(n * 1_000_000, (n + 1) * 1_000_000) for n in range(8, 44)]
    return [*plots, (8_000_000, 44_000_000)]


def main(fixed):
    total = 0
    with multiprocessing.get_context("fork").Pool(2) as pool, logging_service() as log:
        for count in pool.imap_unordered(count_plot, plan_plots(fixed)):
            total += count
            log.info("running total %d", total)
    print(total)


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
