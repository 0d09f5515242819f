"""The names of torch modules, while the modules change. The tests give the reader its time."""

import pytest

from tests.native import torch_stand_in

PRELUDE = (
    torch_stand_in.CLASSES
    + """
    import ctypes, itertools, queue, threading
    from reader_driver import Reader, before_each_copy, library

    reader, seconds = Reader(), itertools.count(1000, 100)
    def seen(*chain, now_s=None):
        *outer, last = *chain, lambda: reader.modules(threading.get_native_id(), now_s or next(seconds))
        return outer[0](*outer[1:], last)

    def copies_for(action):
        copies = itertools.count()
        with before_each_copy(lambda: next(copies) and None):
            action()
        return next(copies)

    def wide(count): return Module(**{str(i): Block(fc=Linear()) for i in range(count)})
"""
)


@pytest.fixture
def check(reader_lab):
    torch_stand_in.install(reader_lab)

    def check(code):
        assert reader_lab.run(PRELUDE + code + '\n    tell("done")') == "done\n"

    return check


def test_a_module_that_is_renamed_moved_or_replaced_has_its_new_name(check):
    check("""
    linear = Linear()
    net = Net(list=Module(a=linear), other=Module())
    assert seen(net, linear) == ["Net", "list.a (Linear)"]
    net["list"]._modules = {"b": linear}  # as `del` does to a ModuleList
    assert seen(net, linear) == ["Net", "list.b (Linear)"]
    net["other"]._modules["c"] = linear
    net["list"]._modules["b"] = conv = Conv()
    assert seen(net, linear) == ["Net", "other.c (Linear)"]
    assert seen(net, conv) == ["Net", "list.b (Conv)"]
    removed = net._modules.pop("other")
    assert seen(net, linear) == ["Net", "Linear"]
    net._modules["back"] = removed
    Linear.__name__ = "Dense"
    assert seen(net, linear) == ["Net", "back.c (Dense)"]
    """)


def test_modules_at_the_addresses_of_freed_ones_have_their_own_names(check):
    check("""
    addresses = []
    for i in range(200):
        kind = [Linear, Conv, Block][i % 3]
        net = Net(**{f"pad{j}": None for j in range(i % 4)}, **{f"n{i}": kind()})
        assert seen(net, net[f"n{i}"]) == ["Net", f"n{i} ({kind.__name__})"]
        addresses.append(id(net[f"n{i}"]))
        del net
    assert len(set(addresses)) < len(addresses) or "asan" in _os.environ.get("LD_PRELOAD", "")
    """)


# `go(module)` has another thread leave the module that it is in, and stand in this one.
MOVING = """
    orders, arrived = queue.SimpleQueue(), queue.SimpleQueue()
    net, next_up = Net(a=Linear(), b=Conv()), []
    def stand():
        arrived.put(None)
        next_up.append(orders.get())
    def serve():
        stand()
        while True: next_up.pop()(stand)
    thread = threading.Thread(target=net, args=[serve], daemon=True)
    thread.start()
    arrived.get()
    def go(module):
        orders.put(module)
        arrived.get()
    def seen_while(between): return reader.modules(thread.native_id, next(seconds), between)
"""


def test_a_call_that_returns_while_it_is_read_keeps_its_own_name(check):
    check(
        MOVING
        + """
    go(net["a"])
    assert seen_while(lambda: None) == ["Net", "a (Linear)"]
    go(net["b"])
    assert seen_while(lambda: go(net["a"])) == ["Net", "b (Conv)"]
    net["a"].compile(), net["b"].compile()
    go(net["b"])
    assert seen_while(lambda: go(net["a"])) in (["Net"], ["Net", "b (Conv)"])
    """
    )


def test_the_first_call_of_a_module_far_down_keeps_its_name_when_it_returns(check):
    check(
        MOVING
        + """
    net._modules["body"] = Module(h=wide(3))
    go(net["a"])
    assert seen_while(lambda: None) == ["Net", "a (Linear)"]
    go(net["body"]["h"]["2"]["fc"])
    assert seen_while(lambda: go(net["a"])) == ["Net", "body.h.2.fc (Linear)"]
    """
    )


@pytest.mark.parametrize("change", ["module.__class__ = Block", "net._modules = {'c': module}"])
def test_a_call_that_has_returned_is_not_named_after_what_took_its_modules_place(check, change):
    """To change the module in place is the sure way to have another at its address."""
    check(
        MOVING
        + f"""
    module = net["b"]
    def replace():
        go(lambda stand: stand())
        {change}
    go(module)
    assert seen_while(lambda: None) == ["Net", "b (Conv)"]
    assert seen_while(replace) == ["Net"]
    """
    )


def test_a_call_that_has_returned_is_not_named_by_a_path_that_came_later(check):
    check(
        MOVING
        + """
    module = Linear()
    assert seen(module) == ["Linear"]
    def adopt():
        go(net["a"])
        net._modules["b"] = module
    go(net["a"])
    assert seen_while(lambda: None) == ["Net", "a (Linear)"]
    go(module)
    assert seen_while(adopt) == ["Net"]
    """
    )


def test_a_forward_of_another_module_is_believed_only_while_it_runs(check):
    """Once it has returned, it cannot be told from a copy that has parts of two calls."""
    check(
        MOVING
        + """
    net["b"].forward = net["a"].forward
    go(net["b"])
    assert seen_while(lambda: None) == ["Net", "b (Conv)"]
    assert seen_while(lambda: go(net["a"])) == ["Net"]
    """
    )


def test_a_module_that_nothing_holds_does_not_have_the_model_listed_again_and_again(check):
    check("""
    net, loss = Net(layers=wide(1000)), Conv()
    first = copies_for(lambda: seen(net, loss, now_s=1))
    assert seen(net, loss, now_s=1.001) == ["Net", "Conv"]
    assert copies_for(lambda: seen(net, loss, now_s=1.002)) < first / 4
    assert copies_for(lambda: seen(net, net["layers"]["999"], now_s=1.003)) < first / 4
    net._modules["loss"] = loss
    assert seen(net, loss, now_s=100) == ["Net", "loss (Conv)"]
    """)


def test_a_loss_that_is_seen_first_does_not_cost_a_held_module_its_path(check):
    check("""
    net, loss = Net(head=Linear(), layers=wide(1000)), Conv()
    assert seen(net, net["head"], now_s=1) == ["Net", "head (Linear)"]
    assert seen(net, loss, now_s=1.001) == ["Net", "Conv"]
    assert seen(net, net["layers"]["7"], now_s=1.002) == ["Net", "layers.7 (Block)"]
    net._modules["head"] = Linear()
    assert seen(net, loss, now_s=100) == ["Net", "Conv"]
    assert seen(net, net["head"], now_s=100.001) == ["Net", "head (Linear)"]
    """)


def test_a_huge_model_is_listed_at_a_bounded_pace_and_not_while_a_fork_waits(check):
    check("""
    net = Net(layers=wide(10_000), towers=Module(**{str(i): wide(1000) for i in range(60)}), head=Linear())
    block, far = net["layers"]["9000"], net["towers"]["59"]["999"]["fc"]
    must_stop = ctypes.PYFUNCTYPE(ctypes.c_bool)(lambda: True)
    library.reader_stop_when(reader.pointer, must_stop)
    assert seen(net, far) == ["Net"]
    library.reader_stop_when(reader.pointer, None)
    assert seen(net, net["head"]) == ["Net", "head (Linear)"]
    assert seen(net, block, block["fc"]) == ["Net", "layers.9000 (Block)", "fc (Linear)"]

    holders, now_s = [Net(net=net) for _ in range(30)], next(seconds)
    names = [seen(holder, far, now_s=now_s) for holder in holders]
    assert (names[0], names[-1]) == (["Net", "Linear"], ["Net"])
    for holder in holders:  # these fill the table
        assert seen(holder, block) == ["Net", "net.layers.9000 (Block)"]
    """)


def test_a_fork_does_not_wait_for_a_listing_in_each_thread(check):
    check("""
    layers, now_s = wide(10_000), next(seconds)
    holders = [Net(layers=layers) for _ in range(30)]
    must_stop = ctypes.PYFUNCTYPE(ctypes.c_bool)(lambda: True)
    library.reader_stop_when(reader.pointer, must_stop)
    first, *others = [copies_for(lambda: seen(net, layers["7"]["fc"], now_s=now_s)) for net in holders]
    assert sum(copies > first / 2 for copies in others) <= 1
    """)


def test_a_model_of_many_experts_has_all_its_names_at_the_default_rate(check):
    check("""
    def expert(): return Block(**{name: Linear() for name in "abcd"})
    def mixture(): return Block(experts=Module(**{str(i): expert() for i in range(256)}))
    net = Net(**{str(i): Block(mlp=mixture()) for i in range(60)})
    for look in range(300):
        at, chosen = str(look % 60), str(look % 256)
        mlp = net[at]["mlp"]
        one = mlp["experts"][chosen]
        names = ["Net", f"{at} (Block)", "mlp (Block)", f"experts.{chosen} (Block)", "d (Linear)"]
        assert seen(net, net[at], mlp, one, one["d"], now_s=1 + look / 100) == names
    """)
