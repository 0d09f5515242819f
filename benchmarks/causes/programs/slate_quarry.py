"""The audit log's handler forces every record to the disk."""

import json
import logging
import os
import sys
import tempfile
from multiprocessing import Process

EXPECTED = {"kinds": ["hot-spot"], "functions": ["emit"], "words": [], "has_fix": True}
FIXED = sys.argv[1:] == ["fixed"]


class AuditHandler(logging.FileHandler):
    def emit(self, record):
        super().emit(record)
        if not FIXED:
            os.fsync(self.stream.fileno())


def schedule(loan):
    balance, months = 10_000 + loan, []
    for _ in range(360):
        balance = round(balance * 1.003 - 55, 2)
        months.append(balance)
    return months


def run_branch(folder, branch):
    log = logging.getLogger(branch)
    log.setLevel(logging.INFO)
    handler = AuditHandler(os.path.join(folder, branch + ".log"))
    log.addHandler(handler)
    for loan in range(1600):
        log.info("loan %d: %s", loan, json.dumps(schedule(loan)[::24]))
    os.fsync(handler.stream.fileno())
    handler.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        jobs = [Process(target=run_branch, args=(folder, name)) for name in ("north", "south")]
        for job in jobs:
            job.start()
        for job in jobs:
            job.join()
        assert all(job.exitcode == 0 for job in jobs)
