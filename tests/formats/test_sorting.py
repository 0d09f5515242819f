"""The external sort that the .pftrace writer and the report share."""

import contextlib
import random
import tempfile

import pytest

from forksafe_prof._formats.sorting import SortBuffer, SortedItems


@pytest.mark.parametrize(("capacity", "chunk_size"), [(1, 1), (50, 1), (500, 60), (10**9, 60)])
def test_lists_that_share_a_buffer_each_come_out_sorted_and_within_its_capacity(capacity, chunk_size):
    chance, added = random.Random(1), ([], [], [])
    with contextlib.closing(SortBuffer(tempfile.TemporaryFile, capacity, chunk_size)) as buffer:
        lists = [SortedItems(buffer) for _ in added]
        for _ in range(600):
            index, item = chance.randrange(3), chance.randbytes(chance.randint(1, 20))
            lists[index].add(item, len(item))
            added[index].append(item)
            assert sum(len(held) for items in lists for held in items.held) < capacity
        for items, wanted in zip(lists, added, strict=True):
            assert list(items) == list(items) == sorted(wanted) and len(items) == len(wanted)


def test_a_spill_in_the_middle_of_a_pass_repeats_nothing():
    wanted = [(number,) for number in range(25)]
    with contextlib.closing(SortBuffer(tempfile.TemporaryFile, 10, 3)) as buffer:
        source = SortedItems(buffer, wanted)
        assert list(SortedItems(buffer, source)) == wanted
