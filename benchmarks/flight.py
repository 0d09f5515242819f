"""What the flight recorder costs a job: python -m benchmarks.flight [--rounds N] [--seconds S]"""

import argparse

from benchmarks import harness
from benchmarks.harness import fresh, spread

# One process does the same work for a while with the recorder on and then off, over and over, because two
# processes differ by more than 1%. A tick of the config thread switches it.
_PROGRAM = """
import json, os, threading, time
import forksafe_prof.auto
from forksafe_prof import span, status, step

def work(depth):
    return work(depth - 1) if depth else sum(number * number for number in range(2000))

def rate(spans):
    began, cpu, own, done = time.perf_counter(), time.process_time(), time.thread_time(), 0
    while (elapsed := time.perf_counter() - began) < {seconds}:
        for _ in range(10):
            work(30)
        if spans:
            with span("batch", number=done):
                step()
        done += 1
    return done / elapsed, 100 * (time.process_time() - cpu - time.thread_time() + own) / elapsed

def switch(seconds):
    path = os.environ["FSPROF_CONFIG"]
    with open(path + ".new", "w") as file:
        file.write(f"flight = {{seconds}}")
    os.replace(path + ".new", path)
    while status()["flight"] != seconds:
        work(30)

for _ in range({threads}):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
turns = {{0: [], 30: []}}
for number in range({rounds}):
    for seconds in sorted(turns, reverse=number % 2):
        switch(seconds)
        turns[seconds].append(rate({spans}))
print(json.dumps([turns[0], turns[30]]))
"""
_JOBS = {
    "pure Python, 30 frames deep": {"spans": False, "threads": 0},
    "and a span and a step about every ms": {"spans": True, "threads": 0},
    "and 50 waiting threads": {"spans": True, "threads": 50},
}


def run(rounds: int, folder: str, seconds: float = 0.5) -> None:
    rows = []
    for name, job in _JOBS.items():
        code = _PROGRAM.format(rounds=rounds, seconds=seconds, **job)
        off, on = fresh(code, FSPROF_CONFIG=f"{folder}/flight.toml")
        slower = [100 * (without / within - 1) for (without, _), (within, _) in zip(off, on, strict=True)]
        rows.append((name, spread(slower), spread([share for _, share in on])))
    heads = ("", "% slower than armed", "our thread, % of a core")
    harness.table("A CPU-bound job with FSPROF_FLIGHT=30s", heads, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.flight", description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="turns with it on and off (default: 30)")
    parser.add_argument("--seconds", type=float, default=0.5, help="of each turn (default: 0.5)")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    with harness.home() as folder:
        run(options.rounds, folder, options.seconds)


if __name__ == "__main__":
    main()
