"""Segments that thinning removes are not taken for deleted files."""

import os
from pathlib import Path

import pytest

from forksafe_prof._spool import layout, owner
from forksafe_prof._spool.keeper import SpoolKeeper
from forksafe_prof._spool.selection import Selection
from tests.support import wait_for


@pytest.fixture
def capture(lab):
    return owner.begin(str(lab.home), Selection(), {}, "t.json")


def make_segments(capture, count):
    paths = [Path(capture.path, f"{pid}-1-3-4294967295.seg") for pid in range(1, count + 1)]
    for path in paths:
        path.touch()
        capture.control.adjust(100, made=1, removed=0)
    return paths


def damage(lab, capture):
    return capture.control.check(os.fsencode(lab.home), os.fsencode(capture.id))


def test_a_removal_that_was_counted_is_no_deletion_and_hides_none(lab, capture):
    first, second, _ = make_segments(capture, 3)
    used = capture.used_bytes()
    capture.control.adjust(-100, 0, 1)
    assert damage(lab, capture) == layout.DAMAGE_NONE
    first.unlink()
    assert damage(lab, capture) == layout.DAMAGE_NONE
    assert (capture.segments_made(), capture.segments_removed(), capture.used_bytes()) == (3, 1, used - 100)
    second.unlink()
    assert damage(lab, capture) == layout.DAMAGE_TO_SPOOL
    wait_for(SpoolKeeper(capture).check)
    assert (capture.control.generation(), capture.segments_made(), capture.segments_removed()) == (1, 0, 0)


def test_the_bytes_used_do_not_fall_below_zero(capture):
    capture.control.adjust(-(1 << 40), 0, 0)
    assert capture.used_bytes() == 0


def test_a_listing_that_begins_again_with_a_larger_buffer_counts_each_segment_once(lab, capture):
    paths = make_segments(capture, 2000)
    assert damage(lab, capture) == layout.DAMAGE_NONE
    paths[0].unlink()
    assert damage(lab, capture) == layout.DAMAGE_TO_SPOOL
