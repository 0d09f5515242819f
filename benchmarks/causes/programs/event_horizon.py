"""A consumer skips task_done for a bad row, so the queue's join never returns; a watchdog ends it."""

import json
import multiprocessing as mp
import os
import sys
import threading

EXPECTED = {"kinds": ["hang"], "functions": ["consume", "run_import"], "words": [], "has_fix": True}
FIXED = sys.argv[1:] == ["fixed"]


def consume(inbox):
    while True:
        try:
            rows = json.loads(inbox.get())
        except ValueError:
            if FIXED:
                inbox.task_done()
            continue
        sorted(json.dumps(row) for row in rows)
        inbox.task_done()


def shut_down(workers):
    for worker in workers:
        worker.terminate()
        worker.join()
    os._exit(0)


def run_import(inbox):
    for n in range(60):
        text = json.dumps([{"batch": n, "row": k} for k in range(3000)])
        inbox.put(text[:-5] if n == 41 else text)
    inbox.join()


if __name__ == "__main__":
    inbox = mp.get_context("fork").JoinableQueue()
    workers = [mp.get_context("fork").Process(target=consume, args=(inbox,), daemon=True) for _ in range(2)]
    for worker in workers:
        worker.start()
    watchdog = threading.Timer(3.6, shut_down, [workers])
    watchdog.start()
    run_import(inbox)
    watchdog.cancel()
