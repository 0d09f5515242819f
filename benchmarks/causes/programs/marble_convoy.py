"""Planted: one of four ranks also does all the paperwork each round, so the rest wait at the Barrier."""

import multiprocessing as mp
import sys
import time

EXPECTED = {"kinds": ["straggler"], "functions": ["radio_position"], "words": [], "has_fix": True}

RANKS, SHIPS, ROUNDS = 4, 16, 32


def steer(position, rank):
    for second in range(30_000):
        position += (second + rank) % 5 * 1e-4
    return position


def radio_position(ship, position):
    time.sleep(0.005)  # stands for a remote call
    return f"{ship}:{position:.2f}"


def escort(rank, barrier, positions, fixed):
    ships = range(rank, SHIPS, RANKS) if fixed else range(SHIPS if rank == 2 else 0)
    for _ in range(ROUNDS):
        positions[rank] = steer(positions[rank], rank)
        for ship in ships:
            radio_position(ship, positions[rank])
        barrier.wait()


def main():
    context = mp.get_context("spawn")
    barrier, positions = context.Barrier(RANKS), context.RawArray("d", RANKS)
    fixed = sys.argv[1:] == ["fixed"]
    fleet = [context.Process(target=escort, args=(n, barrier, positions, fixed)) for n in range(RANKS)]
    for process in fleet:
        process.start()
    for process in fleet:
        process.join()
    print([round(value, 1) for value in positions])


if __name__ == "__main__":
    main()
