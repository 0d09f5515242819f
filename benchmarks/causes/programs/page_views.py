"""Workers make a round trip to a manager's dict for every log line."""

import multiprocessing
import sys

EXPECTED = {
    "kinds": ["pool-overhead"],
    "functions": ["tally"],
    "words": ["manager", "Manager"],
    "has_fix": True,
}


def log_lines(host):
    for i in range(20_000):
        yield f"10.0.{host}.{i % 250} GET /article/{i * i % 97} 200"


def page_of(line):
    return line.split()[2]


def tally(host, shared, fixed):
    counts = {} if fixed else shared
    for line in log_lines(host):
        key = (host, page_of(line))
        counts[key] = counts.get(key, 0) + 1
    if fixed:
        shared.update(counts)


def main(fixed):
    context = multiprocessing.get_context("fork")
    with context.Manager() as manager:
        shared = manager.dict()
        readers = [context.Process(target=tally, args=(host, shared, fixed)) for host in range(2)]
        for reader in readers:
            reader.start()
        for reader in readers:
            reader.join()
        return shared.copy()


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
