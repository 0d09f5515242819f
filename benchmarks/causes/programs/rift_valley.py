"""There is one task for each tenant, and one tenant has nearly all of the calls."""

import sys
from collections import Counter
from decimal import Decimal
from multiprocessing import Pool

EXPECTED = {"kinds": ["pool-uneven"], "functions": ["bill_tenant"], "words": [], "has_fix": True}
FIXED = sys.argv[1:] == ["fixed"]

CALLS = {f"shop-{n}": 25_000 for n in range(7)} | {"telco": 2_200_000}


def bill_tenant(tenant, first, last):
    total, cent = Decimal(0), Decimal("0.01")
    for call in range(first, last):
        minutes = Decimal(call * 7919 % 1800) / 60
        total += (minutes * Decimal("0.035")).quantize(cent)
    return Counter({tenant: total})


if __name__ == "__main__":
    size = 50_000 if FIXED else max(CALLS.values())
    jobs = [(t, first, min(first + size, n)) for t, n in CALLS.items() for first in range(0, n, size)]
    with Pool(2) as pool:
        invoices = sum(pool.starmap(bill_tenant, jobs, chunksize=1), Counter())
    assert invoices.keys() == CALLS.keys()
