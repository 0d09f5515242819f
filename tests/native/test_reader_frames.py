"""The reader's frames, held against the interpreter's own, while the thread stands still."""

import sys

import pytest

# `agree()` compares the whole stack of the thread that calls it.
AGREE = """
    import sys
    from reader_driver import Reader, park
    reader = Reader()

    def truth(frame):
        found = []
        while frame:
            found.append((frame.f_code.co_qualname, frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        return found[::-1]

    def agree(*unused):
        read, expected = reader.own(), truth(sys._getframe())
        assert [frame[:3] for frame in read.frames] == expected and not read.is_torn, (read, expected)
        return 0
"""


def test_every_way_into_a_function_gives_the_interpreters_own_stack(reader_lab):
    program = """
    import asyncio, threading

    def inner(): yield agree()
    def outer():
        for _ in inner(): yield from inner()
    async def leaf(): agree(); await asyncio.sleep(0); agree()
    async def stream(): yield await leaf()
    async def task(): return [each async for each in stream()]
    def catches():
        try: yield
        except KeyError: yield agree()

    class Everything:
        agree()
        def __init__(self): agree()
        def __getitem__(self, key): agree()
        def __del__(self): agree()
        attribute = property(agree)

    def drops_a_local():
        local = Everything()
        return local[0], local.attribute

    def all_ways():
        for _ in range(100):  # until the interpreter has specialised them
            sum(outer()), sorted([1], key=agree), drops_a_local(), eval("agree()")
            next(thrown := catches()), thrown.throw(KeyError)
        asyncio.run(task())

    all_ways()
    thread = threading.Thread(target=all_ways)  # without a GIL, it runs its own copy of the bytecode
    thread.start(), thread.join()
    """
    reader_lab.run(AGREE + program)


@pytest.mark.timeout(0)
def test_each_instruction_that_runs_has_the_interpreters_line(reader_lab):
    program = r"""
    import argparse, ast, difflib, inspect, textwrap, threading
    seen = set()

    def trace(frame, event, argument):
        frame.f_trace_opcodes = True
        if event == "opcode" and frame.f_lineno and (id(frame.f_code), frame.f_lasti) not in seen:
            seen.add((id(frame.f_code), frame.f_lasti))
            read = reader.own().frames[-2]
            assert (read.name, read.line) == (frame.f_code.co_qualname, frame.f_lineno), (read, frame)
            len(seen) % 1000 or tell()
        return trace

    # Long jumps between lines, in both directions, and a table of many blocks.
    far = "".join(f"x = (len,{chr(10) * (n * n % 300)} {n})[0]('')\n" for n in range(300))
    text = inspect.getsource(textwrap.TextWrapper._wrap_chunks)

    def work():
        sys._getframe().f_trace_opcodes = True
        sys.settrace(trace)
        exec(far, {})
        argparse.ArgumentParser().format_help(), ast.unparse(ast.parse(textwrap.dedent(text)))
        list(difflib.ndiff(["one", "three"], ["ore", "tree"]))
        sys.settrace(None)

    thread = threading.Thread(target=work)
    thread.start(), thread.join()
    tell(len(seen))
    """
    assert int(reader_lab.run_long(AGREE + program, beats=5)) > 5000


def test_names_of_every_width_become_utf8_and_a_long_one_keeps_its_end(reader_lab):
    program = r"""
    class Subclass(str): pass
    def look(): return reader.own().frames[-1]

    names = ["", "plain", "caf\xe9", "\u0416\u4e2d", "\U0001f600\xe9", "a\udc80", "x" * 400]
    for name in [*names, Subclass("sub\u4e2d")]:
        look.__code__ = look.__code__.replace(co_qualname=name, co_filename=name)
        assert look()[:2] == (name.encode(errors="backslashreplace").decode(),) * 2, look()
    look.__code__ = look.__code__.replace(co_filename="\udc80" * 5000 + ".py")
    assert look().file == "..." + "\\udc80" * 397 + ".py"
    """
    reader_lab.run(AGREE + program)


def test_code_at_a_reused_address_is_not_taken_for_the_old_and_keys_outlast_the_cache(reader_lab):
    program = r"""
    def look(number, blank_lines):
        names = {"reader": reader}
        exec(f"def f{number:05}():{chr(10) * blank_lines}\n return reader.own()", names)
        function = names.pop(f"f{number:05}")
        addresses.add(id(function.__code__))
        frame = function().frames[-1]
        assert (frame.name, frame.line) == (f"f{number:05}", 2 + blank_lines), frame
        return frame.key

    addresses = set()
    keys = [look(number, blank_lines) for number in range(3000) for blank_lines in (0, 1)]
    assert len(addresses) < len(keys) and len(set(keys)) == 3000 and look(0, 0) == keys[0]
    """
    reader_lab.run(AGREE + program)


@pytest.mark.parametrize("depth", [256, 257, 1000, 100_000])
def test_a_deep_stack_keeps_both_ends(reader_lab, depth):
    program = """
    def even(n): return odd(n - 1) if n else (reader.threads()[0], truth(sys._getframe()))
    def odd(n): return even(n - 1) if n else (reader.threads()[0], truth(sys._getframe()))

    sys.setrecursionlimit(10**6)
    depth = int(sys.argv[1])
    read, expected = even(depth - 3)
    frames = [frame[:3] for frame in read.frames[:-1]]
    assert (len(frames) + 1, read.cut, read.is_torn) == (256, depth - 256, False)
    assert frames == expected[: read.cut_at] + expected[read.cut_at + read.cut :]
    assert bool(read.cut_at) == bool(read.cut)
    """
    reader_lab.run(AGREE + program, depth)


def test_frames_larger_than_a_chunk_and_long_chains_of_generators_are_followed(reader_lab):
    program = """
    exec("def huge(call):\\n " + ";".join(f"v{n} = 0" for n in range(5000)) + "\\n return call()")
    huge(lambda: huge(agree))

    def chain(n): yield from chain(n - 1) if n else [agree()]
    list(chain(100))
    """
    reader_lab.run(AGREE + program)


@pytest.mark.skipif(sys.version_info < (3, 13), reason="the table of offsets came with 3.13")
def test_an_interpreter_of_another_layout_gives_a_reason_and_no_stacks(reader_lab):
    program = """
    import ctypes
    table = (ctypes.c_uint64 * 16).in_dll(ctypes.pythonapi, "_PyRuntime")
    table[9] -= 8  # where an interpreter's threads are said to start
    from reader_driver import Reader
    assert Reader().threads() == []
    tell(Reader().fault().decode())
    """
    assert "laid out otherwise" in reader_lab.run(program)
