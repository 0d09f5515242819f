"""Samples name the torch modules that a thread is in. Each case stands still in a thread of its own."""

import pytest

from tests.native import torch_stand_in
from tests.worker.collectors.sampled import Job

PREFIX = "nn.Module: "
PRELUDE = (
    torch_stand_in.CLASSES
    + """
    import threading
    never = threading.Lock()
    never.acquire()
    def parked(): never.acquire()
    def park(name, first, *rest):
        threading.Thread(target=first, args=[*rest, parked], name=name, daemon=True).start()
"""
)

CASES = r"""
    shared = Linear()
    blocks = Module(**{str(i): Block(fc=Linear(), act=shared) for i in range(4)})
    net = Net(nothing=None, gone=Conv(), body=Module(h=blocks), lm_head=Linear(), again=shared)
    del net._modules["gone"]
    block = blocks["3"]
    park("child", net, net["lm_head"])
    park("through_lists", net, block, block["fc"])
    park("forward_called_directly", net, block.forward, block["fc"])
    park("shorter_of_two_paths", net, shared)
    park("first_of_equal_paths", blocks, shared)
    park("shared", net, block, shared)
    park("not_held", net, block, net["lm_head"])
    park("itself", net, net)

    ring = Net(child=Block(), sibling=Conv())
    ring["child"]._modules.update(owner=ring, me=ring["child"], sibling=ring["sibling"])
    park("ring", ring, ring["child"], ring["sibling"])

    compiled = Net(fc=Linear())
    compiled.compile(), compiled["fc"].compile()
    park("compiled", compiled, compiled["fc"])
    park("unwrapped", net._call_impl, net["lm_head"]._call_impl)

    odd = Net(**{"größe 层 😀": type("Schicht层", (Module,), {})(), 'a"\n\0\udc80 (b)': Conv()})
    odd._modules.update({"x" * 240: Conv(), 7: Conv()})
    for name, module in zip(["wide", "any_characters", "too_long", "no_text"], odd._modules.values()):
        park(name, odd, module)
    hear()
"""
EXPECTED = {
    "child": ["Net", "lm_head (Linear)"],
    "through_lists": ["Net", "body.h.3 (Block)", "fc (Linear)"],
    "forward_called_directly": ["Net", "body.h.3.fc (Linear)"],
    "shorter_of_two_paths": ["Net", "again (Linear)"],
    "first_of_equal_paths": ["Module", "0.act (Linear)"],
    "shared": ["Net", "body.h.3 (Block)", "act (Linear)"],
    "not_held": ["Net", "body.h.3 (Block)", "Linear"],
    "itself": ["Net", "Net"],
    "ring": ["Net", "child (Block)", "sibling (Conv)"],
    "compiled": ["Net", "fc (Linear)"],
    "unwrapped": ["Net", "lm_head (Linear)"],
    "wide": ["Net", "größe 层 😀 (Schicht层)"],
    "any_characters": ["Net", 'a"\n\0\\udc80 (b) (Conv)'],
    "too_long": ["Net", "Conv"],
    "no_text": ["Net", "Conv"],
}


def parked(job, names):
    def all_parked(sampled):
        inside = {sampled.names.get(sample.tid) for sample in sampled.inside("parked")}
        return inside >= set(names)

    job.until(all_parked)
    return job.now().latest()  # a look at a thread that was still moving may be torn


def modules_of(sample):
    """Also checks that each stands before a frame of `_call_impl`, and each of those after one."""
    made_up = [at for at, frame in enumerate(sample.frames) if frame.name.startswith(PREFIX)]
    assert made_up == [at - 1 for at, frame in enumerate(sample.frames) if frame.name == "Module._call_impl"]
    assert {sample.frames[at][1:] for at in made_up} == {("", 0, 0)}
    return [sample.frames[at].name.removeprefix(PREFIX) for at in made_up]


@pytest.mark.parametrize("release", torch_stand_in.RELEASES)
def test_a_module_is_named_by_its_path_from_the_enclosing_one(lab, release):
    torch_stand_in.install(lab, release)
    job = Job(lab, CASES, prelude=PRELUDE)
    latest = parked(job, EXPECTED)
    assert {name: modules_of(latest[name]) for name in EXPECTED} == EXPECTED
    job.tell()
    job.finish()


def test_names_do_not_count_as_frames_of_a_stack_that_is_cut(lab):
    torch_stand_in.install(lab)
    program = """
    import sys, traceback
    chain = [Block()]
    for i in reversed(range(100)):
        chain.insert(0, Block(**{f"n{i}": chain[0]}))
    park("deep", *chain)
    (ident,) = [thread.ident for thread in threading.enumerate() if thread.name == "deep"]
    wait_for(lambda: sys._current_frames()[ident].f_code is parked.__code__)
    tell(len(traceback.extract_stack(sys._current_frames()[ident])))
    hear()
    """
    job = Job(lab, program, prelude=PRELUDE)
    depth = int(job.hear())
    sample = parked(job, ["deep"])["deep"]
    outer, inner = sample.frames[: sample.cut_at], sample.frames[sample.cut_at :]
    real = [sum(bool(frame.file) for frame in part) for part in (outer, inner)]
    assert (real, sample.cut) == ([64, 192], depth - 256)
    outer_names = [f"n{i} (Block)" for i in range(19)]
    inner_names = [f"n{i} (Block)" for i in range(37, 100)]
    assert modules_of(sample) == ["Block", *outer_names, "Block", *inner_names]
    job.tell()
    job.finish()
