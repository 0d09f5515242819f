"""Nothing is wrong: three threads in a pipeline each wait as long for their own service."""

import collections
import queue
import threading
import time

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def download(outbox):
    for number in range(250):
        time.sleep(0.01)
        outbox.put({"number": number, "text": "printer on fire" if number % 9 == 0 else "lost password"})
    outbox.put(None)


def classify(inbox, outbox):
    while (ticket := inbox.get()) is not None:
        time.sleep(0.01)
        outbox.put({**ticket, "urgent": "fire" in ticket["text"]})
    outbox.put(None)


def assign(inbox):
    desks = collections.Counter()
    while (ticket := inbox.get()) is not None:
        time.sleep(0.01)
        desks[ticket["urgent"]] += 1


def main():
    new, classified = queue.Queue(8), queue.Queue(8)
    stages = [
        threading.Thread(target=download, args=(new,)),
        threading.Thread(target=classify, args=(new, classified)),
        threading.Thread(target=assign, args=(classified,)),
    ]
    for stage in stages:
        stage.start()
    for stage in stages:
        stage.join()


if __name__ == "__main__":
    main()
