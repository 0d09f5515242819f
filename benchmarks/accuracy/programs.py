"""Programs that time themselves: python -m benchmarks.accuracy.programs NAME SECONDS

A timed statement takes one line, and keeps no large result, which would be freed after the last lap. Work is
counted out, not ended by a clock, so that it cannot fall into step with a sampler.
"""

import asyncio
import collections
import hashlib
import itertools
import json
import os
import random
import re
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from benchmarks.accuracy import stopwatch
from benchmarks.accuracy.stopwatch import Work, has_time, lap, measured, repeat, start

NUMBERS = list(range(100_000))
SHUFFLED = random.Random(0).sample(NUMBERS, 10_000)
BYTES = random.Random(0).randbytes(1 << 20)
TEXT = "lorem ipsum dolor " * 20_000
BIG = 7**20_000


def spin(count: int) -> None:
    while count:
        count -= 1


def in_threads(*works: Work) -> None:
    threads = [threading.Thread(target=work) for work in works]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


# Operators, which run long without the interpreter ever looking up.


def is_known(number: int) -> bool:
    return number in NUMBERS


def successor(number: int) -> int:
    return number + 1


def operators() -> None:
    began = start()
    is_known(-1)
    began = lap(began, is_known)
    successor(1)
    began = lap(began, successor)
    _ = "ipsum lorem" in TEXT
    began = lap(began)
    len(NUMBERS * 2)
    lap(began)


def big_integers() -> None:
    began = start()
    square = BIG * BIG
    began = lap(began)
    _ = square // BIG
    began = lap(began)
    _ = BIG**3
    lap(began)


def c_iterators() -> None:
    began = start()
    sum(itertools.islice(itertools.cycle(range(10)), 100_000))
    began = lap(began)
    collections.deque(map(abs, NUMBERS), 0)
    began = lap(began)
    len([*zip(NUMBERS, SHUFFLED, strict=False)])
    lap(began)


# C that calls back into Python.


def slow_key(number: int) -> int:
    began = start()
    spin(500)
    lap(began)
    return number


def slow_replacement(match: re.Match[str]) -> str:
    began = start()
    match.string.count("ipsum", 0, 100_000)
    lap(began)
    return ""


def callbacks() -> None:
    began = start()
    sorted(SHUFFLED[:100], key=slow_key)
    began = lap(began)
    sorted(SHUFFLED, key=successor)
    began = lap(began)
    re.sub("dolor", slow_replacement, TEXT, count=20)
    lap(began)


# Generators and coroutines, whose frames are linked to a caller only while they run.


def produce(count: int) -> Iterator[int]:
    for number in range(count):
        began = start()
        spin(1500)
        lap(began)
        yield number


def transform(numbers: Iterator[int]) -> Iterator[int]:
    while True:
        began = start()
        number = next(numbers, None)
        began = lap(began)
        if number is None:
            return
        spin(800)
        lap(began)
        yield number


def consume() -> None:
    began = start()
    spin(500)
    lap(began)


def generators() -> None:
    for _ in transform(produce(100)):
        consume()


def count_up(count: int) -> Iterator[int]:
    for number in range(count):  # noqa: UP028
        yield number


def shift(numbers: Iterator[int]) -> Iterator[int]:
    for number in numbers:
        yield number + 1


def fast_generators() -> None:
    """They yield too often to time themselves. Their lines here lose time if torn stacks are dropped."""
    began = start()
    sum(shift(shift(count_up(10_000))))
    began = lap(began)
    spin(40_000)
    began = lap(began, spin)
    max(count_up(20_000))
    lap(began)


async def parse() -> None:
    began = start()
    spin(6000)
    lap(began)


async def serve() -> None:
    while has_time():
        await parse()
        await asyncio.sleep(0)


async def look_up() -> None:
    while has_time():
        began = start()
        _ = 30_000 in NUMBERS
        began = lap(began)
        spin(2000)
        lap(began)
        await asyncio.sleep(0)


async def run_tasks() -> None:
    await asyncio.gather(serve(), serve(), look_up())


def coroutines() -> None:
    asyncio.run(run_tasks())


# Threads.


def small_request() -> None:
    began = start()
    spin(30_000)
    lap(began)


def large_request() -> None:
    began = start()
    spin(60_000)
    began = lap(began)
    is_known(-1)
    lap(began, is_known)


def between_requests() -> None:
    began = start()
    spin(50_000)
    lap(began)


def short_threads() -> None:
    """The main thread works too, so time that short threads lose shows in the shares."""
    while has_time():
        in_threads(partial(measured, small_request))
        in_threads(partial(measured, large_request))
        measured(between_requests)


def fight_in_python() -> None:
    began = start()
    spin(100_000)
    began = lap(began)
    call_often(50_000)
    lap(began, call_often)


def fight_in_c() -> None:
    began = start()
    _ = BIG**8
    began = lap(began)
    spin(100_000)
    lap(began)


def gil_fight() -> None:
    in_threads(*[partial(repeat, fight_in_python)] * 4)


def uneven_gil_fight() -> None:
    """By CPU time only: a thread gives up the GIL just after a long operator, and so waits inside `lap`."""
    in_threads(*[partial(repeat, fight_in_python), partial(repeat, fight_in_c)] * 2)


def gil_released() -> None:
    began = start()
    hashlib.sha256(BYTES).digest()
    began = lap(began)
    spin(40_000)
    began = lap(began, spin)
    zlib.compress(BYTES[:50_000])
    lap(began)


# Stacks that change fast.


def fibonacci(number: int) -> int:
    return number if number < 2 else fibonacci(number - 1) + fibonacci(number - 2)


def descend(depth: int) -> None:
    descend(depth - 1) if depth else spin(40_000)


def recursion() -> None:
    began = start()
    fibonacci(21)
    began = lap(began, fibonacci)
    descend(100)
    began = lap(began, descend)
    is_known(-1)
    lap(began, is_known)


def fail(depth: int) -> None:
    if not depth:
        raise KeyError(depth)
    fail(depth - 1)


def catch(count: int, depth: int) -> None:
    for _ in range(count):
        try:
            fail(depth)
        except KeyError:
            pass


def exceptions() -> None:
    began = start()
    catch(2000, 0)
    began = lap(began, catch)
    catch(300, 20)
    began = lap(began, catch)
    spin(30_000)
    lap(began, spin)


def brief() -> int:
    return sum(range(350))


def less_brief() -> int:
    return sum(range(600))


def short_functions() -> None:
    """A few microseconds each: much shorter, and the clock's own time would count."""
    began = start()
    for _ in range(100):
        brief()
        began = lap(began, brief)
        less_brief()
        began = lap(began, less_brief)
        spin(200)
        began = lap(began, spin)


def call_often(count: int) -> None:
    for number in range(count):
        successor(successor(number))


def tiny_functions() -> None:
    """Calls of some tens of nanoseconds, timed in batches."""
    began = start()
    call_often(10_000)
    began = lap(began, call_often)
    sum(map(successor, SHUFFLED))
    began = lap(began)
    spin(30_000)
    lap(began, spin)


# The kernel.


def system_calls() -> None:
    began = start()
    for _ in range(100):
        os.stat(__file__)
        began = lap(began)
        spin(300)
        began = lap(began, spin)
        os.urandom(2000)
        began = lap(began)


def clock_reads() -> None:
    """Each lap reads the thread's CPU clock, where the kernel tends to notice that a slice is over."""
    began = start()
    spin(3000)
    began = lap(began, spin)
    call_often(500)
    lap(began, call_often)


def short_sleeps() -> None:
    began = start()
    spin(60_000)
    began = lap(began, spin)
    time.sleep(0.002)
    began = lap(began)
    is_known(-1)
    lap(began, is_known)


def first_in_burst() -> None:
    spin(400_000)


def rest_of_burst() -> None:
    spin(1_200_000)


def bursts() -> None:
    """A sampler that has backed off must not miss the beginning of the work."""
    began = start()
    time.sleep(random.uniform(0.2, 0.4))
    began = lap(began)
    first_in_burst()
    began = lap(began, first_in_burst)
    rest_of_burst()
    lap(began, rest_of_burst)


class Program(NamedTuple):
    run: Work
    on_cpu: bool = False  # shares of the threads' CPU time, not of their time by the wall clock


PROGRAMS = {
    "operators": Program(partial(repeat, operators)),
    "big-integers": Program(partial(repeat, big_integers)),
    "c-iterators": Program(partial(repeat, c_iterators)),
    "callbacks": Program(partial(repeat, callbacks)),
    "generators": Program(partial(repeat, generators)),
    "fast-generators": Program(partial(repeat, fast_generators)),
    "coroutines": Program(partial(repeat, coroutines)),
    "short-threads": Program(short_threads, on_cpu=True),
    "gil-fight": Program(gil_fight),
    "uneven-gil-fight": Program(uneven_gil_fight, on_cpu=True),
    "gil-released": Program(partial(repeat, gil_released)),
    "recursion": Program(partial(repeat, recursion)),
    "exceptions": Program(partial(repeat, exceptions)),
    "short-functions": Program(partial(repeat, short_functions)),
    "tiny-functions": Program(partial(repeat, tiny_functions)),
    "system-calls": Program(partial(repeat, system_calls)),
    "clock-reads": Program(partial(repeat, clock_reads), on_cpu=True),
    "short-sleeps": Program(partial(repeat, short_sleeps), on_cpu=True),
    "bursts": Program(partial(repeat, bursts), on_cpu=True),
}

if __name__ == "__main__":
    program = PROGRAMS[sys.argv[1]]
    print(json.dumps(stopwatch.run(program.run, float(sys.argv[2]), program.on_cpu)))
