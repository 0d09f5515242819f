from itertools import pairwise

EVERY_CALL = ("--python", "calls", "--min-call", "0")
BEGAN_EARLIER, UNFINISHED = "fsprof.began_earlier", "fsprof.unfinished"


def calls(trace, **wanted):
    return trace.find(cat="python_function", **wanted)


def marks(event):
    return {name for name in (BEGAN_EARLIER, UNFINISHED) if event.get("args", {}).get(name)}


def tree(trace, root):
    """What the call `root` called, as "a(b c) d". Fails if its row does not nest."""
    events = calls(trace, pid=root["pid"], tid=root["tid"])
    assert all(one["ts"] < other["ts"] for one, other in pairwise(events))
    stack, children = [(float("inf"), [])], {}
    for event in events:
        start_ns = round(event["ts"] * 1000)
        end_ns = start_ns + round(event["dur"] * 1000)
        while stack[-1][0] < start_ns:
            stack.pop()
        assert end_ns <= stack[-1][0], event
        stack[-1][1].append(event)
        stack.append((end_ns, children.setdefault(id(event), [])))

    def show(event):
        inside = children[id(event)]
        return " ".join(one["name"] + (f"({show(one)})" if children[id(one)] else "") for one in inside)

    return show(root)


def tree_of(trace, name, **wanted):
    (root,) = calls(trace, name=name, **wanted)
    return tree(trace, root)
