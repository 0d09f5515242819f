"""Planted: a child program that is slow to get ready is run once per sheet instead of once for all."""

import contextlib
import functools
import subprocess
import sys
import threading
import time
import zlib

EXPECTED = {"kinds": ["hot-spot"], "functions": ["convert_sheets"], "words": [], "has_fix": True}


def mix(rounds, seed):
    value = seed
    for n in range(rounds):
        value = (value * 31 + n) % 1_000_003
    return value


def retry(attempts):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args):
            for attempt in range(attempts - 1):
                try:
                    return function(*args)
                except OSError:
                    time.sleep(0.05 * 2**attempt)
            return function(*args)

        return wrapper

    return decorate


@contextlib.contextmanager
def watchdog(seconds):
    timer = threading.Timer(seconds, print, ("still running",), {"file": sys.stderr})
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


TOOL = "import sys, time; time.sleep(0.3); sys.stdout.write(sys.stdin.read().upper())"


@retry(3)
def convert_sheets(sheets):
    text = "\n".join(sheets)
    done = subprocess.run(
        [sys.executable, "-S", "-c", TOOL], input=text, capture_output=True, text=True, check=True
    )
    return done.stdout.splitlines()


def draft_sheet(number):
    return f"sheet {number} code {mix(200_000, number)}"


def main(fixed):
    with watchdog(30):
        sheets = [draft_sheet(number) for number in range(9)]
        groups = [sheets] if fixed else [[sheet] for sheet in sheets]
        pages = []
        for group in groups:
            pages.extend(convert_sheets(group))
    print(len(pages), zlib.crc32("".join(pages).encode()))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
