"""Planted: spawned workers compress and upload each report inside a shared multiprocessing lock."""

import gzip
import multiprocessing as mp
import sys
import time

EXPECTED = {"kinds": ["lock-contention"], "functions": ["lodge", "hand_over"], "words": [], "has_fix": True}


def hand_over(text):
    packed = gzip.compress(text.encode())
    time.sleep(0.025)  # stands for an upload
    return len(packed)


class Clerk(mp.get_context("spawn").Process):
    def __init__(self, district, lock, total, fixed):
        super().__init__(name=f"clerk-{district}")
        self.district, self.lock, self.total, self.fixed = district, lock, total, fixed

    def compose(self, day):
        return "\n".join(f"{self.district},{day},{n},{n * day % 59}" for n in range(1200))

    def lodge(self, text):
        if self.fixed:
            size = hand_over(text)
            with self.lock:
                self.total.value += size
        else:
            with self.lock:
                self.total.value += hand_over(text)

    def run(self):
        for day in range(28):
            self.lodge(self.compose(day))


if __name__ == "__main__":
    context = mp.get_context("spawn")
    shared_lock, shared_total = context.Lock(), context.RawValue("q", 0)
    clerks = [Clerk(n, shared_lock, shared_total, sys.argv[1:] == ["fixed"]) for n in range(4)]
    for clerk in clerks:
        clerk.start()
    for clerk in clerks:
        clerk.join()
    print(shared_total.value)
