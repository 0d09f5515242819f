"""Planted: the pool is given a bound method, so a big chart is pickled along with every task."""

import multiprocessing as mp
import sys

EXPECTED = {"kinds": ["pool-overhead"], "functions": ["clearance"], "words": ["argument"], "has_fix": True}


class Chart:
    def __init__(self, side):
        self.side = side
        self.depths = {(x, y): 4.0 + (x * y) % 31 for x in range(side) for y in range(side)}

    def clearance(self, course):
        side = self.side
        return min(self.depths[n % side, (n * course) % side] for n in range(12_000))


def adopt(chart):
    global CHART
    CHART = chart


def plot_course(course):
    return CHART.clearance(course)


def main():
    chart, courses = Chart(260), range(1, 121)
    context = mp.get_context("spawn")
    if sys.argv[1:] == ["fixed"]:
        with context.Pool(2, adopt, (chart,)) as pool:
            print(sum(pool.imap_unordered(plot_course, courses)))
    else:
        with context.Pool(2) as pool:
            print(sum(pool.imap_unordered(chart.clearance, courses)))


if __name__ == "__main__":
    main()
