"""Nothing is wrong: threads share a lock, but hold it so briefly that they seldom meet."""

import base64
import collections
import random
import threading
import time

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}

LOCK = threading.Lock()
SENT = collections.Counter()


def compose(number):
    return base64.b64encode(f"Dear customer {number}, your parcel is on its way.".encode() * 20)


def deliver(message, rng):
    time.sleep(rng.uniform(0.008, 0.016))
    return len(message)


def account(domain, size):
    with LOCK:
        SENT[domain] += size


def courier(seed):
    rng = random.Random(seed)
    for number in range(210):
        account(number % 9, deliver(compose(number), rng))


def main():
    threads = [threading.Thread(target=courier, args=(seed,)) for seed in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    main()
