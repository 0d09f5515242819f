"""Two processes compute each price while they hold the ledger's file lock."""

import contextlib
import fcntl
import multiprocessing as mp
import sys
import tempfile
import time

EXPECTED = {
    "kinds": ["lock-contention"],
    "functions": ["run", "opened", "appraise"],
    "words": [],
    "has_fix": True,
}


@contextlib.contextmanager
def opened(path):
    with open(path, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def appraise(lot):
    return sum(i * lot % 7 for i in range(330_000))


class Clerk(mp.Process):
    def __init__(self, path, lots, early):
        super().__init__()
        self.path, self.lots, self.early = path, lots, early

    def run(self):
        for lot in self.lots:
            price = appraise(lot) if self.early else None
            with opened(self.path) as file:
                if price is None:
                    price = appraise(lot)
                file.write(f"{lot},{price}\n")
            time.sleep(0.001)


def main(fixed):
    with tempfile.NamedTemporaryFile() as ledger:
        clerks = [Clerk(ledger.name, range(i, 110, 2), fixed) for i in range(2)]
        for clerk in clerks:
            clerk.start()
        while any(clerk.is_alive() for clerk in clerks):
            time.sleep(0.05)
        assert len(ledger.readlines()) == 110


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
