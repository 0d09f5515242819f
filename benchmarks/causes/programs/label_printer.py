"""Three printers share a queue, and only one is told to stop. A watchdog ends the program."""

import os
import queue
import sys
import threading
import time

EXPECTED = {"kinds": ["hang"], "functions": ["print_labels"], "words": [], "has_fix": True}


def print_labels(labels):
    while labels.get() is not None:
        time.sleep(0.01)


def main(fixed):
    watchdog = threading.Timer(3, os._exit, [0])
    watchdog.start()
    labels = queue.Queue()
    printers = [threading.Thread(target=print_labels, args=(labels,)) for _ in range(3)]
    for printer in printers:
        printer.start()
    for label in [*range(120), *[None] * (3 if fixed else 1)]:
        labels.put(label)
    for printer in printers:
        printer.join()
    watchdog.cancel()


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
