"""Nothing is wrong: two spawned workers do equal work in each round and meet at a barrier."""

import multiprocessing as mp

import forksafe_prof

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def lime(hide):
    return sum(i * hide % 7 for i in range(400_000))


def curry(hide):
    return sum(i * hide % 11 for i in range(400_000))


def tend(bell, pipe):
    total = 0
    for hide in range(1, 37):
        forksafe_prof.step()
        total += lime(hide) + curry(hide)
        bell.wait()
    pipe.send(total)


def main():
    context = mp.get_context("spawn")
    bell = context.Barrier(2)
    pipes = [context.Pipe(duplex=False) for _ in range(2)]
    workers = [context.Process(target=tend, args=(bell, theirs)) for _, theirs in pipes]
    for worker in workers:
        worker.start()
    assert all(ours.recv() for ours, _ in pipes)
    for worker in workers:
        worker.join()


if __name__ == "__main__":
    main()
