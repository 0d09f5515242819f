"""Six threads log through one handler, which waits for a remote end while it holds logging's lock."""

import logging
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

EXPECTED = {"kinds": ["lock-contention"], "functions": ["emit", "visit"], "words": [], "has_fix": True}

log = logging.getLogger("rounds")


class OfficeHandler(logging.Handler):
    def emit(self, record):
        self.format(record)
        time.sleep(0.012)


def drive(stable):
    time.sleep(0.015)
    return stable % 4 + 1


def visit(stable, logger):
    shoes = drive(stable)
    logger.info("stable %d: %d shoes", stable, shoes)
    return shoes


def main(fixed):
    log.setLevel(logging.INFO)
    loggers = [log.getChild(f"van{i}") for i in range(6)]
    for logger in loggers if fixed else [log]:
        logger.addHandler(OfficeHandler())
    with ThreadPoolExecutor(6) as pool:
        futures = [pool.submit(visit, i, loggers[i % 6]) for i in range(220)]
        assert sum(f.result() for f in as_completed(futures))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
