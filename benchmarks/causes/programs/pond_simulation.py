"""Nothing is wrong: every step takes the same time, spread over several parts."""

import random

import forksafe_prof

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def diffuse(cells):
    return [(cells[i - 2] + cells[i - 1] + cells[i]) / 3 for i in range(len(cells))]


def grow(cells):
    return [cell + 0.1 * cell * (1 - cell) - 0.01 * cell * cell for cell in cells]


def graze(cells, rng):
    return [cell * (0.9 + 0.1 * rng.random()) for cell in cells]


def spread(cells):
    mean = sum(cells) / len(cells)
    return sum((cell - mean) ** 2 for cell in cells)


def main():
    rng = random.Random(0)
    cells = [rng.random() for _ in range(40_000)]
    history = []
    for _ in range(200):
        forksafe_prof.step()
        cells = graze(grow(diffuse(cells)), rng)
        history.append(spread(cells))
    return history


if __name__ == "__main__":
    main()
