"""Nothing is wrong: a semaphore keeps calls to a supplier within the four at a time that it allows."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


class Supplier:
    def __init__(self):
        self.slots = threading.BoundedSemaphore(4)

    @contextlib.contextmanager
    def session(self):
        with self.slots:
            yield self

    def order(self, item):
        time.sleep(0.04 + item % 3 * 0.01)
        return item * 2


def restock(supplier, item):
    with supplier.session() as session:
        return session.order(item)


def main():
    supplier = Supplier()
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(restock, supplier, item) for item in range(210)]
        assert sum(f.result() for f in as_completed(futures))


if __name__ == "__main__":
    main()
