"""Concordance.admit looks each word up in a list, where a set would do."""

import multiprocessing as mp
import random
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed

EXPECTED = {"kinds": ["hot-spot"], "functions": ["admit"], "words": [], "has_fix": True}


class Concordance:
    def __init__(self, quick):
        self.order = []
        self.known = set() if quick else self.order

    def admit(self, words):
        for word in words:
            word = word.strip().lower()
            if word not in self.known:
                self.order.append(word)
                if self.known is not self.order:
                    self.known.add(word)


def transcribe(folio):
    rng = random.Random(folio)
    return [f" Verbum{rng.randrange(5000):05d}" for _ in range(9000)]


def process_folio(folio, quick):
    book = Concordance(quick)
    book.admit(transcribe(folio))
    return len(sorted(book.order))


def main(fixed):
    with ProcessPoolExecutor(2, mp_context=mp.get_context("spawn")) as pool:
        futures = [pool.submit(process_folio, folio, fixed) for folio in range(14)]
        assert sum(f.result() for f in as_completed(futures))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
