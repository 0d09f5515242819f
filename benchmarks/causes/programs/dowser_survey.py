"""Workers return every reading, though the parent only wants the strongest."""

import dataclasses
import functools
import multiprocessing as mp
import sys

EXPECTED = {
    "kinds": ["pool-overhead"],
    "functions": ["sound_field", "main"],
    "words": ["result"],
    "has_fix": True,
}


@dataclasses.dataclass
class Reading:
    x: int
    y: int
    pull: float


def strongest(readings):
    return max(readings, key=lambda reading: reading.pull)


def sound_field(brief, field):
    readings = [Reading(i % 200, i // 200, i * field % 97 / 97) for i in range(20_000)]
    return [strongest(readings)] if brief else readings


def main(fixed):
    wells = []
    with mp.get_context("fork").Pool(2) as pool:
        for readings in pool.imap_unordered(functools.partial(sound_field, fixed), range(36)):
            wells.append(strongest(readings))
    assert len(wells) == 36


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
