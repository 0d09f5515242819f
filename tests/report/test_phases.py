"""The phases of a model's loop, and the findings that speak of them. Times are milliseconds."""

import random

import pytest

from tests.report.made_up import BACKWARD, MadeUp, losses

MODEL = "Module._call_impl;Linear.forward"
NEXT = "_BaseDataLoaderIter.__next__"
FETCH = "_MapDatasetFetcher.fetch"
TRAIN = [(f"main;{MODEL}", 30), (f"main;{BACKWARD}", 60), ("main;wrapper;SGD.step", 10)]


def loop(*steps):
    """A part of a step is a stack, its length, and for a wait for a batch, the loader's name."""
    trace = MadeUp()
    trace.process(1, "train.py")
    now = 0
    for number, parts in enumerate(steps):
        start = now
        for stack, length, *loader in parts:
            if loader:
                trace.span(1, "wait for batch", now, length, loader=loader[0])
            if FETCH in stack:
                trace.span(1, "produce batch", now, length)
            now = trace.stacks(1, now, (stack, length, length))
        trace.span(1, f"ProfilerStep#{number}", start, now - start, tid=2 * 10**7)
    return trace


def in_ms(parts):
    return {part["name"]: round(1000 * part["time_s"]) for part in parts}


def split_of(trace, folder):
    return in_ms(trace.report(folder)["roles"][0]["steps"]["split"])


def test_what_an_optimizer_calls_to_run_the_model_is_not_the_optimizer(tmp_path):
    inside = "main;wrapper;SGD.step"
    step = [(f"{inside};closure;{MODEL}", 40), (f"{inside};closure;cross_entropy", 15)]
    step += [(f"{inside};closure;{BACKWARD}", 30), (f"{inside};closure;wrapper", 5), (inside, 10)]
    wanted = {"forward": 40, "backward": 30, "optimizer": 15, "cross_entropy": 15}
    assert split_of(loop(step), tmp_path) == wanted


def test_an_optimizer_of_the_users_own_keeps_its_update(tmp_path):
    inside = "main;wrapper;Mine.step"
    step = [(f"{inside};closure;{MODEL}", 40), (inside, 10), (f"{inside};update", 20)]
    assert split_of(loop(step), tmp_path) == {"forward": 40, "optimizer": 30}


def test_lightnings_hooks_can_nest_either_way(tmp_path):
    hook = "Strategy.training_step;Net.training_step"
    automatic = [(f"main;wrapper;SGD.step;Closure.closure;{hook};cross_entropy", 10)]
    manual = [(f"main;{hook};wrapper;SGD.step", 20), (f"main;{hook};{BACKWARD}", 30)]
    validation = "main;_EvaluationLoop.run"
    pause = [(f"{validation};{MODEL}", 40), (f"{validation};Trainer.save_checkpoint;torch.save", 50)]
    wanted = {"forward": 10, "optimizer": 20, "backward": 30, "evaluation": 40, "checkpoints": 50}
    assert split_of(loop(automatic + manual + pause), tmp_path) == wanted


def test_a_forward_pass_that_backward_repeats_is_backward_and_a_transform_is_data(tmp_path):
    step = [(f"main;{BACKWARD};{MODEL}", 70), (f"main;{NEXT};{FETCH};{MODEL}", 30, "Images")]
    assert split_of(loop(step, step), tmp_path) == {"backward": 140, "wait for data": 60}


@pytest.mark.parametrize(
    ("name", "is_in_every_step", "callee", "wanted"),
    [
        ("validate", False, MODEL, "evaluation"),
        ("run_eval", True, NEXT, "evaluation"),
        ("evaluate_actions", True, MODEL, "forward"),
        ("validate_shapes", False, "check", "check"),
        ("test_training", False, BACKWARD, "backward"),
        ("save_checkpoint", False, "copy_weights", "checkpoints"),
    ],
)
def test_a_functions_name_alone_does_not_make_an_evaluation(tmp_path, name, is_in_every_step, callee, wanted):
    extra = [(f"main;{name};{callee}", 1000)] + [(f"main;{name};{MODEL}", 1)] * (name == "test_training")
    steps = [TRAIN + extra * (is_in_every_step or number == 3) for number in range(6)]
    split = split_of(loop(*steps), tmp_path)
    assert max(split, key=split.get) == wanted


def batches(loader, count, then):
    return [(f"main;{NEXT}", 5, loader), *then] * count


@pytest.mark.parametrize("loader", ["Held", "Images"])
def test_a_pass_over_a_loader_that_trains_nothing_is_an_evaluation(tmp_path, loader):
    inline = [*batches(loader, 10, [(f"main;{MODEL}", 45)]), (f"main;{NEXT}", 5, loader)]
    steps = [inline * (number % 4 == 3) + batches("Images", 1, TRAIN) for number in range(8)]
    wanted = {"evaluation": 1010, "backward": 480, "forward": 240, "optimizer": 80, "wait for data": 40}
    # Over the training loader, a pass runs on into the wait for the next step's batch.
    wanted |= {"evaluation": 1020, "wait for data": 30} if loader == "Images" else {}
    assert split_of(loop(*steps), tmp_path) == wanted


@pytest.mark.parametrize(
    "steps",
    [
        [batches("Images", 4, TRAIN[:2]) + TRAIN[2:]] * 8,  # gradients add up over several batches
        [batches("Images", 4, []) + TRAIN] * 8,  # or all of those are fetched first
        [batches("Easy", 8, []) + TRAIN] * 3 + [batches("Hard", 8, []) + TRAIN] * 7,
        [batches("Replay", 4, TRAIN[:2]) * (number % 4 == 3) + TRAIN for number in range(8)],
    ],
)
def test_batches_that_are_trained_on_are_no_evaluation(tmp_path, steps):
    split = split_of(loop(*steps), tmp_path)
    assert "evaluation" not in split and "wait for data" in split


@pytest.mark.parametrize("quarter", [1, 4, 30])
def test_samples_beside_timed_waits_take_nothing_from_any_phase(tmp_path, quarter):
    """Samples come every 10 ms or so, and each stands for the time since the one before."""
    trace, dice, whole = MadeUp(), random.Random(0), 36_000
    trace.process(1, "train.py")
    for start in range(0, whole, 4 * quarter):
        trace.span(1, f"ProfilerStep#{start}", start, 4 * quarter, tid=2 * 10**7)
        trace.span(1, "wait for batch", start, quarter, loader="Images")
    now = 0
    while now < whole:
        length = dice.randrange(5000, 15000) / 1000
        stack = (NEXT, MODEL, BACKWARD, BACKWARD)[int((now + length) / quarter) % 4]
        now = trace.stacks(1, now, (f"main;{stack}", length, length))
    shares = {name: 100 * ms / whole for name, ms in split_of(trace, tmp_path).items()}
    assert shares == pytest.approx({"wait for data": 25, "forward": 25, "backward": 50}, abs=1.5)


def test_slow_steps_that_start_a_loaders_workers_say_so(tmp_path):
    start = [("main;_MultiProcessingDataLoaderIter.__init__", 600)]
    (finding,) = losses(loop(*(start * (number % 5 == 4) + TRAIN for number in range(20))).report(tmp_path))
    assert finding["title"].endswith("in main (train.py:7), which starts a DataLoader's workers")
    assert "persistent_workers" in finding["advice"]


def test_a_loop_with_no_optimizer_is_split_by_what_it_calls(tmp_path):
    trace, inside = MadeUp(), "evaluate;Trainer.evaluate;GenerationMixin._sample"
    token = [
        (f"{inside};{MODEL}", 6, 6),
        (f"{inside};LogitsProcessorList.__call__;cross_entropy", 2, 2),
        (inside, 1, 1),
    ]
    trace.stacks(
        trace.process(1, "chat.py"), 0, (f"{inside};GenerationMixin._prefill;{MODEL}", 10, 10), *token * 10
    )
    (role,) = trace.report(tmp_path)["roles"]
    wanted = {"forward": 60, "LogitsProcessorList.__call__": 20, "prefill": 10, "GenerationMixin._sample": 10}
    assert (role["steps"], in_ms(role["phases"])) == (None, wanted)


def test_an_evaluation_after_the_last_step_is_a_phase_and_no_loss(tmp_path):
    trace = loop(*[TRAIN] * 10)
    trace.stacks(1, 1000, (f"main;Trainer.evaluate;{MODEL}", 3000, 3000))
    report = trace.report(tmp_path)
    assert in_ms(report["roles"][0]["phases"])["evaluation"] == 3000 and not losses(report)
    assert "of that time: evaluation 75%, backward 15%, forward 8%" in report["findings"][0]["evidence"]


@pytest.mark.parametrize(
    ("pause", "title"),
    [
        (
            f"Trainer.evaluate;compute_loss;{MODEL}",
            "60% of step time goes to evaluation, in Trainer.evaluate (trainer.py:7)",
        ),
        (
            "Trainer.evaluate;compute_metrics",
            "60% of step time goes to evaluation, in Trainer.evaluate (trainer.py:7); "
            "100% of that is in compute_metrics (train.py:7)",
        ),
        (
            "Trainer._save_checkpoint;torch.save",
            "60% of step time goes to checkpoints, in Trainer._save_checkpoint (trainer.py:7)",
        ),
    ],
)
def test_a_frameworks_pauses_are_named_and_not_the_line_that_started_it(tmp_path, pause, title):
    steps = [[(f"main;Trainer.train;{pause}", 1500)] * (number % 10 == 5) + TRAIN for number in range(20)]
    steps[4] = [*TRAIN, (steps[5][0][0], 4)]  # the first sample of a pause can reach into the step before
    steps[5] = [(steps[5][0][0], 1496), *TRAIN]
    (finding,) = losses(loop(*steps).report(tmp_path))
    assert (finding["kind"], finding["title"], finding["cost_s"]) == ("slow-steps", title, 3)
    assert finding["evidence"][0].startswith("it takes 1.5 s at a time, in 2 of 20 steps")


def test_a_wait_for_validation_data_names_the_function_and_spares_the_training_workers(tmp_path):
    validation = [(f"main;validate;{NEXT};{FETCH};Held.__getitem__", 100, "Held")] * 10
    trace = loop(*(validation * (number % 10 == 5) + batches("Images", 1, TRAIN) for number in range(20)))
    trace.stacks(trace.process(2, "loader 0", 1), 0, ("Queue.get", 4100, 0))
    (finding,) = losses(trace.report(tmp_path))
    assert finding["title"] == (
        "49% of step time waits for data from the DataLoader of Held, in evaluation, "
        "in validate (train.py:7); it has no loader workers and spends 100% of that time in "
        "Held.__getitem__ (train.py:7)"
    )
    assert "num_workers" in finding["advice"] and "larger batches" not in finding["advice"]
    assert "apart from evaluation, its steps waited 100 ms for data" in finding["evidence"]


def test_each_loader_has_its_own_finding_and_workers(tmp_path):
    step = [(f"main;{NEXT}", 200, "Images"), (f"main;more;{NEXT}", 100, "2nd Images"), *TRAIN]
    trace = loop(*[step] * 10)
    for pid, role, function in (2, "loader 0", "decode"), (3, "loader 0 (2nd Images)", "augment"):
        trace.stacks(trace.process(pid, role, 1), 0, (f"{FETCH};{function}", 4000, 4000))
    report = trace.report(tmp_path)
    assert [finding["title"] for finding in losses(report)] == [
        "50% of step time waits for data from the DataLoader of Images, in main (train.py:7); "
        "loader workers spend 100% of that time in decode (train.py:7)",
        "25% of step time waits for data from the DataLoader of the 2nd Images, in more (train.py:7); "
        "loader workers spend 100% of that time in augment (train.py:7)",
    ]
    assert [role["role"] for role in report["roles"]] == ["train.py", "loader 0", "loader 0 (2nd Images)"]


def test_torchs_own_range_for_a_wait_does_not_hide_the_loaders_name(tmp_path):
    trace = loop(*[[(f"main;{NEXT}", 200, "Images"), (f"main;{NEXT}", 20, "Masks"), *TRAIN]] * 10)
    for start in range(0, 3200, 320):
        trace.span(1, "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", start - 0.001, 200)
    (finding,) = losses(trace.report(tmp_path))
    assert "from the DataLoader of Images" in finding["title"]


def test_a_wait_that_began_before_the_capture_has_no_span_and_is_still_a_wait(tmp_path):
    trace = loop([(f"main;{NEXT}", 500), *TRAIN], batches("Images", 1, TRAIN))
    assert split_of(trace, tmp_path)["wait for data"] == 505


def test_a_pass_over_the_data_before_training_is_no_evaluation(tmp_path):
    trace = loop(*[TRAIN] * 4)
    for start in range(-500, 0, 50):
        trace.span(1, "wait for batch", start, 50, loader="Images")
    assert in_ms(trace.report(tmp_path)["roles"][0]["phases"])["wait for data"] == 500


def test_the_only_steps_batches_are_no_evaluation(tmp_path):
    assert split_of(loop(batches("Images", 4, []) + TRAIN), tmp_path)["wait for data"] == 20


def test_with_no_stacks_to_show_backward_a_rare_loader_is_not_called_an_evaluation(tmp_path):
    trace = loop(*(batches("Replay", 6, TRAIN[:2]) * (number == 3) + TRAIN for number in range(8)))
    trace.events = [event for event in trace.events if event["cat"] != "python_sample"]
    assert split_of(trace, tmp_path).keys() == {"wait for data", "other"}


def test_our_saving_of_operators_is_neither_the_users_span_nor_the_optimizer(tmp_path):
    trace = loop(*(TRAIN + [("main;wrapper", 1000)] * (number % 5 == 4) for number in range(10)))
    trace.span(1, "fsprof: save operators", 500, 1000), trace.span(1, "fsprof: save operators", 2000, 1000)
    report = trace.report(tmp_path)
    wanted = {"fsprof (saving operators)": 2000, "backward": 600, "forward": 300, "optimizer": 100}
    assert in_ms(report["roles"][0]["steps"]["split"]) == wanted and not losses(report)
    assert report["notes"][0].startswith("Saving operators took 67% of the time of train.py")


def test_an_evaluation_on_one_rank_has_its_own_line_and_is_no_fault_of_the_host(tmp_path):
    trace = MadeUp()
    for pid in 1, 2:
        trace.process(pid, f"rank {pid - 1}")
        pause = ("main:8;validate:20;Module._call_impl:1", 1000, "run")
        pause = pause if pid == 1 else ("main:9;all_reduce:1", 1000, "lock")
        now = 0
        for number in range(20):
            parts = [pause] * (number % 5 == 4) + [("main:5;Module._call_impl:1", 100, "run")]
            length = sum(part[1] for part in parts)
            trace.states(pid, *parts, start=now).span(
                pid, f"ProfilerStep#{number}", now, length, tid=2 * 10**7
            )
            now += length
    found = {finding["kind"]: finding for finding in losses(trace.report(tmp_path))}
    assert found["slow-steps"]["hot_line"]["line"] == 20
    assert found["straggler"]["advice"].startswith("Share it among the ranks. Evaluate less often")


def test_an_inline_evaluation_has_its_own_hot_line_and_not_its_functions_longest(tmp_path):
    trace, now = MadeUp(), 0
    trace.process(1, "train.py")
    for number in range(20):
        start = now
        for _ in range(10 * (number % 10 == 5)):
            trace.span(1, "wait for batch", now, 1, loader="Held")
            trace.states(
                1, (f"main:19;{NEXT}:1", 1, "run"), ("main:20;Module._call_impl:1", 49, "run"), start=now
            )
            now += 50
        trace.states(1, ("main:5;Module._call_impl:1", 100, "run"), start=now)
        now += 100
        trace.span(1, f"ProfilerStep#{number}", start, now - start, tid=2 * 10**7)
    (finding,) = losses(trace.report(tmp_path))
    assert (finding["function"]["name"], finding["hot_line"]["line"]) == ("main", 20)
