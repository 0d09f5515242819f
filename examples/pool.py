"""A process pool with uneven work, and no word of the profiler in it.

fsprof run -o trace.json -- python examples/pool.py      # the whole run
FSPROF=1 python examples/pool.py --seconds 60            # then, elsewhere: fsprof trace -d 2s
"""

import argparse
import hashlib
import multiprocessing
import time


def count_primes(limit: int) -> int:
    found = 0
    for number in range(2, limit):
        divisor = 2
        while divisor * divisor <= number and number % divisor:
            divisor += 1
        found += divisor * divisor > number
    return found


def checksum(size: int) -> str:
    return hashlib.sha256(bytes(size)).hexdigest()


def work(item: int) -> int:
    checksum(8_000_000)
    return count_primes(10_000 + 2_000 * item)


def main() -> None:
    parser = argparse.ArgumentParser(description="A process pool to trace.")
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=1, help="the least number, however long they take")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--start-method", choices=multiprocessing.get_all_start_methods())
    args = parser.parse_args()
    end = time.monotonic() + args.seconds
    with multiprocessing.get_context(args.start_method).Pool(args.workers) as pool:
        done = 0
        while True:
            primes = sum(pool.map(work, range(16), chunksize=1))
            done += 1
            if done >= args.rounds and time.monotonic() >= end:
                break
    print(f"{primes} primes")


if __name__ == "__main__":
    main()
