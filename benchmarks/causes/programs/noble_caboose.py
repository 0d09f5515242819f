"""Healthy: after a short set-up, two spawned workers with heartbeat threads share even jobs from a queue."""

import json
import multiprocessing as mp
import re
import tempfile
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}

WORD = re.compile(r"[a-z]+\d*")


@contextmanager
def heartbeat(beats):
    stop = threading.Event()

    def beat():
        while not stop.wait(0.25):
            with beats.get_lock():
                beats.value += 1

    thread = threading.Thread(target=beat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def read_notes(path):
    return [json.loads(line)["note"] for line in path.read_text().splitlines()]


def split_notes(notes):
    return [WORD.findall(note) for note in notes]


def count_words(sentences):
    counts = Counter()
    for words in sentences:
        counts.update(words)
    return counts


def guard(jobs, results, beats):
    totals = Counter()
    with heartbeat(beats):
        for path in iter(jobs.get, None):
            totals += count_words(split_notes(read_notes(path)))
    results.put(totals)


def main():
    context = mp.get_context("spawn")
    jobs, results, beats = context.Queue(), context.Queue(), context.Value("i", 0)
    with tempfile.TemporaryDirectory() as folder:
        text = "\n".join(json.dumps({"note": f"brake{n % 40} checked at post{n % 70}"}) for n in range(6000))
        for number in range(220):
            path = Path(folder, f"{number}.jsonl")
            path.write_text(text)
            jobs.put(path)
        guards = [context.Process(target=guard, args=(jobs, results, beats)) for _ in range(2)]
        for process in guards:
            jobs.put(None)
            process.start()
        totals = results.get() + results.get()
        for process in guards:
            process.join()
    print(totals.most_common(1))


if __name__ == "__main__":
    main()
