"""Healthy: a controller runs until a threading.Timer ends it, with timed waits between light checks."""

import logging
import tempfile
import threading
from pathlib import Path

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}

log = logging.getLogger("crossing")


class Controller:
    def __init__(self):
        self.closing = threading.Event()
        self.changed = threading.Condition()
        self.readings = []

    def poll_treadle(self):
        while not self.closing.wait(0.05):
            with self.changed:
                self.readings.append(sum(n % 3 for n in range(2000)))
                self.changed.notify()

    def report(self):
        while not self.closing.is_set():
            with self.changed:
                self.changed.wait(timeout=0.25)
                count = len(self.readings)
            log.info("%d readings", count)


def main():
    with tempfile.TemporaryDirectory() as folder:
        logging.basicConfig(filename=Path(folder, "crossing.log"), level=logging.INFO)
        controller = Controller()
        threads = [
            threading.Timer(3.0, controller.closing.set),
            threading.Thread(target=controller.poll_treadle),
            threading.Thread(target=controller.report),
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        logging.shutdown()
    print(len(controller.readings))


if __name__ == "__main__":
    main()
