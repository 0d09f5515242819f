"""Planted: twenty CPU-bound workers, each with its own warm-up, compete for two cores."""

import multiprocessing as mp
import random
import sys
from concurrent.futures import ProcessPoolExecutor

EXPECTED = {
    "kinds": ["cpu-starvation"],
    "functions": ["roll_wagon", "survey_track"],
    "words": [],
    "has_fix": True,
}

GRADES = []


def survey_track():
    rng = random.Random(4)
    GRADES.extend(sum(rng.random() for _ in range(60)) / 60 for _ in range(20_000))


def roll_wagon(seed):
    speed = 1.0 + seed % 5
    for _ in range(35):
        for grade in GRADES:
            speed += grade * 0.01 - speed * speed * 0.0004
    return speed


def main():
    workers = 2 if sys.argv[1:] == ["fixed"] else 20
    with ProcessPoolExecutor(workers, mp.get_context("fork"), survey_track) as pool:
        print(round(sum(pool.map(roll_wagon, range(100))), 2))


if __name__ == "__main__":
    main()
