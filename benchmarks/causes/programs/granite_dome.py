"""Nothing is wrong: two processes fill their own databases, and lock only to count their progress."""

import json
import multiprocessing as mp
import sqlite3
from contextlib import closing

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


class Shard(mp.Process):
    def __init__(self, number, done):
        super().__init__()
        self.number, self.done = number, done

    def events(self, day):
        return [json.dumps({"user": n * 31 % 700, "spent": (n + day) % 83}) for n in range(3000)]

    def decode(self, lines):
        return [(event["user"], event["spent"]) for event in map(json.loads, lines)]

    def run(self):
        with closing(sqlite3.connect(":memory:")) as db:
            db.execute("create table event (user int, spent int)")
            db.execute("create index by_user on event (user)")
            for day in range(84):
                rows = self.decode(self.events(day + self.number))
                with db:
                    db.executemany("insert into event values (?, ?)", rows)
                    db.execute("select user, sum(spent) from event group by user").fetchall()
                    db.execute("delete from event")
                with self.done.get_lock():
                    self.done.value += 1


if __name__ == "__main__":
    done = mp.Value("i", 0)
    shards = [Shard(n, done) for n in range(2)]
    for shard in shards:
        shard.start()
    for shard in shards:
        shard.join()
    assert done.value == 168
