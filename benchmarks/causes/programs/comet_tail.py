"""Workers look every visit up in a manager's dict, one round trip each."""

import hashlib
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import Manager
from urllib.parse import parse_qs, urlsplit

EXPECTED = {"kinds": ["pool-overhead"], "functions": ["label_visits"], "words": ["manager"], "has_fix": True}
FIXED = sys.argv[1:] == ["fixed"]


def read_visits(hour):
    for n in range(2200):
        url = urlsplit(f"/shop/item?campaign={n % 300}&user={hour}-{n}&lang=en")
        query = parse_qs(url.query)
        yield query["campaign"][0], hashlib.sha1(query["user"][0].encode()).hexdigest()


def label_visits(campaigns, hour):
    if FIXED:
        campaigns = campaigns.copy()
    seen = Counter()
    for campaign, user in read_visits(hour):
        seen[campaigns[campaign], user[0]] += 1
    return seen


if __name__ == "__main__":
    with Manager() as manager, ProcessPoolExecutor(2) as pool:
        campaigns = manager.dict({str(n): f"channel-{n % 9}" for n in range(300)})
        report = sum(pool.map(partial(label_visits, campaigns), range(20)), Counter())
    assert report.total() == 20 * 2200
