"""What `fsprof stacks` says of ranks, from made-up answers."""

import itertools

import pytest

from forksafe_prof._cli.stacks_text.ranks import describe_world
from forksafe_prof._report.live.places import own_frame_at
from forksafe_prof._report.live.ranks import describe_worlds
from forksafe_prof._report.live.verdict import name_ranks

LIBRARY = "/env/lib/python3.11/site-packages/"
_pids = itertools.count(100)


def own(line, name="train"):
    return [{"name": name, "file": "/me/train.py", "line": line}]


def library(name, file):
    return [{"name": name, "file": LIBRARY + file, "line": 1}]


def collective(name, line=10):
    return own(line) + library(name, "torch/distributed/distributed_c10d.py")


ALL_REDUCE, BARRIER = collective("all_reduce"), collective("barrier", 11)
BACKWARD = own(12) + library("Tensor.backward", "torch/_tensor.py")
GPU_SYNC = own(13) + library("synchronize", "torch/cuda/__init__.py")
THREAD_BARRIER = own(14) + library("Barrier.wait", "threading.py") + library("Condition.wait", "threading.py")


def thread(tid, frames, moved=False, slept=True):
    stack = {"frames": frames, "own_at": own_frame_at(frames), "sources": []}
    return stack | {"tid": tid, "moved": moved, "slept": slept and not moved}


def rank(number, frames=ALL_REDUCE, step=5, later=None, moved=False, slept=True, **facts):
    """With no frames, it is stopped."""
    pid = facts.pop("pid", next(_pids))
    worker = {"host": "a", "pid": pid, "ppid": 1, "role": "", "job": "j", "master": "", "backend": "gloo"}
    worker |= {"rank": number, "world_size": 3, "step": step, "step_age_s": None}
    if not frames:
        silence = {"answered": False, "reason": "it is stopped", "threads": [], "second_look": None}
        return worker | silence | {"step": None} | facts
    worker |= {"answered": True, "reason": "", "second_look": {"after_s": 1, "step": later or step}}
    return worker | {"threads": [thread(pid, frames, moved, slept)]} | facts


def verdict(*workers):
    (world,) = describe_worlds(list(workers))
    assert world["verdict"]["text"] in describe_world(world)
    return world["verdict"]


@pytest.mark.parametrize(
    ("others", "odd", "kind", "absent", "text"),
    [
        ({}, {"frames": own(3)}, "absent", [1], "Rank 1 is not in the all_reduce that ranks 0, 2 wait in."),
        ({}, {"frames": own(3), "moved": True}, "absent", [1], "Rank 1 is not in"),
        ({}, {"later": 9}, "absent", [1], "Rank 1 is not in"),
        ({}, {"frames": BACKWARD + own(4, "hook")}, "absent", [1], "Rank 1 is not in"),
        ({}, {"frames": THREAD_BARRIER}, "absent", [1], "Rank 1 is not in"),
        ({}, {}, "together", [], "Ranks 0-2 wait in all_reduce, and no rank is missing."),
        ({}, {"frames": BARRIER}, "different", [], "rank 1 in barrier; ranks 0, 2 in all_reduce."),
        ({}, {"frames": BACKWARD}, "different", [], "rank 1 in backward; ranks 0, 2 in all_reduce."),
        (
            {},
            {"step": 4},
            "different",
            [],
            "rank 1 in all_reduce of step 4; ranks 0, 2 in all_reduce of step 5",
        ),
        ({}, {"frames": collective("all_reduce", 20)}, "different", [], "by different lines"),
        ({}, {"frames": None}, "incomplete", [], "Ranks 0, 2 wait in all_reduce. Rank 1 did not answer."),
        ({}, {"rank": None}, "incomplete", [], "Ranks 0, 2 wait in all_reduce. Rank 1 was not seen."),
        (
            {"frames": BACKWARD},
            {"frames": own(3)},
            "apart",
            [1],
            "in backward at both looks, and rank 1 was not",
        ),
        ({"frames": GPU_SYNC}, {"frames": own(3)}, "apart", [1], "Ranks 0, 2 were in synchronize at both"),
        ({"frames": own(7)}, {"frames": own(3)}, "apart", [1], "Ranks 0, 2 were at one line at both looks"),
        ({"slept": False}, {"frames": own(3)}, "apart", [1], "Ranks 0, 2 were in all_reduce at both looks"),
        ({"later": 6}, {"later": 6}, "moving", [], "Ranks 0-2 moved on between the looks."),
        ({"later": 6}, {"frames": None}, "unclear", [], "between the looks. Rank 1 did not answer."),
        ({"moved": True}, {"frames": own(3)}, "unclear", [], "Rank 1 did not move"),
        (
            {"step": None, "slept": False},
            {"step": None, "slept": False, "frames": own(3)},
            "unclear",
            [],
            "may be a healthy loop",
        ),
    ],
)
def test_the_verdict_says_no_more_than_two_looks_show(others, odd, kind, absent, text):
    found = verdict(rank(0, **others), rank(1, **odd), rank(2, **others))
    assert (found["kind"], found["absent"]) == (kind, absent) and text in found["text"]


def test_a_rank_that_has_ended_no_step_is_behind_those_that_have():
    found = verdict(rank(0), rank(1, own(3), step=None), rank(2))
    assert "Rank 1 is in step 0, and the furthest in step 5." in found["notes"]


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_only_with_nccl_may_an_absent_rank_have_joined_already(backend):
    found = verdict(*(rank(n, own(3) if n else BARRIER, backend=backend) for n in range(3)))
    assert any("NCCL" in note for note in found["notes"]) == (backend == "nccl")


def test_ranks_in_one_helper_are_told_apart_by_its_callers():
    (world,) = describe_worlds([rank(n, own(30 if n else 40, "main") + ALL_REDUCE) for n in range(3)])
    assert world["verdict"]["kind"] == "different"
    assert [each["through"]["line"] for each in world["ranks"]] == [40, 30, 30]
    assert "      through main (train.py:40)" in describe_world(world)


def test_neither_a_hosts_folders_nor_a_launchers_frames_set_a_rank_apart():
    elsewhere = [frame | {"file": "/mnt" + frame["file"]} for frame in ALL_REDUCE]
    launched = library("_wrap", "torch/multiprocessing/spawn.py") + ALL_REDUCE
    assert verdict(rank(0), rank(1, elsewhere), rank(2, launched))["kind"] == "together"


def test_a_rank_that_trains_on_another_thread_is_judged_by_that_one():
    ranks = [rank(0, own(1)), rank(1, own(1) + library("Thread.join", "threading.py")), rank(2)]
    ranks[0]["threads"].append(thread(7, ALL_REDUCE))
    ranks[1]["threads"].append(thread(8, own(3)))
    (world,) = describe_worlds(ranks)
    assert world["verdict"]["absent"] == [1] and [each["tid"] for each in world["ranks"][:2]] == [7, 8]


def test_a_stopped_process_that_never_gave_its_rank_is_pointed_out():
    (world,) = describe_worlds([rank(0), rank(None, None, pid=7), rank(None, None, ppid=2), rank(2)])
    assert (world["unseen"], [each["pid"] for each in world["silent_siblings"]]) == ([1], [7])


def pair(*facts):
    return [rank(number, world_size=2, **each) for number, each in enumerate(facts)]


@pytest.mark.parametrize(
    "worlds",
    [
        pytest.param([pair({}, {}), pair({"ppid": 2}, {"ppid": 2})], id="one job id, two launchers"),
        pytest.param([pair({"host": h}, {"host": h}) for h in "ab"], id="the same job on two hosts"),
        pytest.param([pair({"job": "x"}, {"job": "y", "host": "b"})], id="a job id for each host"),
        pytest.param([pair({"job": j, "ppid": 2}, {"job": j, "host": "b"}) for j in "xy"], id="by job id"),
        pytest.param(
            [pair({"master": m}, {"master": m, "host": "b"}) for m in ("a:1", "b:1")], id="by address"
        ),
        pytest.param([pair({"master": "localhost:1"}, {"master": "a:1", "host": "b"})], id="two names"),
        pytest.param([pair({"pid": p}, {"ppid": p}) for p in (7, 8)], id="rank 0 starts the others"),
        pytest.param([pair({}, {}), pair({"ppid": 2}, {"host": "b"})], id="beside a whole one"),
        pytest.param([[rank(0, master="a:1")], [rank(1, master="a:2")]], id="parts of two"),
        pytest.param([[rank(0, world_size=2)], [rank(1, world_size=3)]], id="two sizes"),
    ],
)
def test_ranks_are_put_with_their_peers(worlds):
    found = describe_worlds([worker for world in worlds for worker in world])
    assert sorted([each["pid"] for each in world["ranks"]] for world in found) == sorted(
        [each["pid"] for each in world] for world in worlds
    )


def test_neither_a_ranks_wrapper_nor_a_world_of_one_is_a_world():
    wrappers = [rank(number, own(1), pid=7 + number, backend="") for number in range(3)]
    ranks = [rank(number, ppid=7 + number) for number in range(3)]
    assert verdict(*wrappers, *ranks, rank(0, world_size=1))["kind"] == "together"


def test_a_large_world_takes_few_lines():
    (world,) = describe_worlds(
        [rank(n, own(n) if n % 20 == 7 else BARRIER, world_size=999) for n in range(990)]
    )
    assert len(lines := list(describe_world(world))) < 40 and max(map(len, lines)) < 250
    assert name_ranks([0, 1, 2, 4, 6, 7]) == "ranks 0-2, 4, 6, 7"
