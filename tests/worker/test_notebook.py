"""`%%fsprof` and the display of a trace(), in a real Jupyter kernel and in IPython's terminal."""

import hashlib
import json
import re
import signal
from html.parser import HTMLParser

import pytest

from tests.support import Lab, require, within

# A front end in a process of its own: a line of JSON in for each cell, and one out for each of its outputs.
FRONT_END = """
    import json, os, signal, sys
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip=os.environ["FSPROF_DIR"] + "-kernel")
    manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager.start_kernel(stdout=sys.stderr)
    client = manager.client()
    client.start_channels()
    client.wait_for_ready()
    signal.signal(signal.SIGUSR1, lambda *_: manager.interrupt_kernel())

    def send(kind, content):
        print(json.dumps([kind, content]), flush=True)

    while line := hear():
        reply = client.execute_interactive(
            json.loads(line), output_hook=lambda it: send(it["msg_type"], it["content"]), stop_on_error=False
        )
        send("reply", reply["content"])
    manager.shutdown_kernel(now=True)
"""
SPIN = """\
def spin(seconds=0.15):
    until = time.thread_time() + seconds
    while time.thread_time() < until: sum(range(5000))
"""
SPIN_LINE = "while time.thread_time() < until: sum(range(5000))"


class Cell:
    """What a cell put out."""

    def __init__(self, messages):
        of = lambda kind: [content for name, content in messages if name == kind]  # noqa: E731
        (self.reply,) = of("reply")
        self.name = f"Cell In[{self.reply['execution_count']}]"
        self.printed = "".join(content["text"] for content in of("stream"))
        self.results = [content["data"] for content in of("execute_result")]
        self.displays = [content["data"] for content in of("display_data")]
        self.errors = [re.sub(r"\x1b\[[\d;]*m", "", "\n".join(e["traceback"])) for e in of("error")]

    @property
    def text(self):
        (shown,) = self.displays
        return shown["text/plain"]

    @property
    def path(self):
        return re.search(r"\nThe trace is in (.*)$", self.text)[1]


class Kernel:
    def __init__(self, lab):
        self.lab = lab
        folders = {name: lab.folder / name for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR")}
        self.front_end = lab.start(FRONT_END, env=folders)
        self.run("%load_ext forksafe_prof\nimport asyncio, multiprocessing, os, sys, time, forksafe_prof")
        self.spin = self.run(SPIN).name

    def run(self, code, when_ready=None):
        """`when_ready` is called when the cell prints "ready"."""
        self.front_end.tell(json.dumps(code))
        messages = []
        while not messages or messages[-1][0] != "reply":
            messages.append(json.loads(self.front_end.hear(timeout_s=120)))
            if when_ready and messages[-1][1].get("text", "").startswith("ready"):
                when_ready()
        return Cell(messages)

    def interrupt(self):
        self.front_end.process.send_signal(signal.SIGUSR1)

    def report(self, path):
        return json.loads(self.lab.fsprof("report", "--json", "--top", "100", path).stdout)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    require("ipykernel")
    lab = Lab(tmp_path_factory.mktemp("notebook"))
    try:
        started = Kernel(lab)
        yield started
        started.front_end.tell("")
        started.front_end.finish()
    finally:
        lab.close()


def places(role, table="by_total"):
    return {(row["name"], row["file"], row["line"]) for row in role[table]}


def lines_of_stacks(trace):
    return {state["args"].get("lines") for state in trace.find(cat="python_state")}


def frame_of(page):
    found = {}

    class Finder(HTMLParser):
        def handle_starttag(self, tag, attributes):
            found[tag] = dict(attributes)

    Finder().feed(page)
    assert set(found) == {"iframe", "details", "summary", "pre", "p"}
    return found["iframe"]


def test_a_cell_and_its_workers_are_reported_by_the_names_and_lines_of_cells(kernel):
    cell = kernel.run(
        "%%fsprof --rate 200\n"
        "\n"
        "spin()\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool: pool.apply(spin)\n"
        "spawned = multiprocessing.get_context('spawn').Process(target=time.sleep, args=(0.01,))\n"
        "spawned.start(); spawned.join()\n"
        "kept = 6 * 7\n"
        "kept"
    )
    assert (cell.reply["status"], cell.results) == ("ok", [{"text/plain": "42"}])
    assert f"spin ({kernel.spin}:3): {SPIN_LINE}" in cell.text
    assert "\x1b" not in cell.text
    frame = frame_of(cell.displays[0]["text/html"])
    assert frame["sandbox"] == "allow-scripts"
    assert frame["srcdoc"].startswith("<!doctype html>") and kernel.spin in frame["srcdoc"]
    assert kernel.run("_, forksafe_prof.status()['state']").results == [{"text/plain": "(42, 'off')"}]

    report = kernel.report(cell.path)
    roles = {role["role"].partition("-")[0]: role for role in report["roles"]}
    assert "SpawnProcess" in roles
    for role in ("ipykernel_launcher.py", "ForkPoolWorker"):
        assert ("spin", kernel.spin, 1) in places(roles[role])
    assert ("<module>", cell.name, 3) in places(roles["ipykernel_launcher.py"], "by_line")
    assert "blocked-loop" not in {finding["kind"] for finding in report["findings"]}
    trace = kernel.lab.trace(cell.path)
    assert "3 3" in lines_of_stacks(trace)  # the cell's and spin's, with no frame of the kernel's around them
    assert not trace.samples(name="Heartbeat.run")
    assert SPIN_LINE not in trace.path.read_text() + json.dumps(report)
    assert kernel.lab.spools() == []


def test_exact_calls_have_cells_names_and_not_the_kernels_frames_or_threads(kernel):
    cell = kernel.run("%%fsprof --python calls\nspin(0.01)")
    trace = kernel.lab.trace(cell.path)
    calls = {(e["name"], e["args"].get("file")) for e in trace.find(cat="python_function") if "args" in e}
    assert {("spin", kernel.spin), ("<module>", cell.name)} <= calls
    assert {"IPKernelApp.start", "Heartbeat.run", "device"}.isdisjoint(name for name, _ in calls)


def test_top_level_await_works_and_is_not_blamed_for_the_kernels_own_tasks(kernel):
    cell = kernel.run("%%fsprof\nspin(0.3)\nawait asyncio.sleep(0, 'woken')")
    assert cell.results == [{"text/plain": "'woken'"}]
    states = kernel.lab.trace(cell.path).find(cat="python_state")
    assert {state["args"]["tasks"] for state in states if state["args"].get("lines") == "2 3"} == {1}
    assert "blocked-loop" not in {finding["kind"] for finding in kernel.report(cell.path)["findings"]}


def test_an_exception_has_the_editors_line_and_no_frame_of_ours_and_the_report_follows(kernel):
    cell = kernel.run("%%fsprof\nspin()\n1 / 0\nprint('not reached')")
    (error,) = cell.errors
    assert (cell.reply["ename"], cell.printed) == ("ZeroDivisionError", "")
    assert re.findall(r"^(?:Cell|File) .*", error, re.MULTILINE) == [f"{cell.name}, line 3"]
    assert f"spin ({kernel.spin}:1)" in cell.text
    assert not kernel.lab.trace(cell.path).samples(name="InteractiveShell.showtraceback")


def test_the_report_follows_an_interrupt(kernel):
    cell = kernel.run("%%fsprof\nspin()\nprint('ready')\nwhile True: time.sleep(0.01)", kernel.interrupt)
    assert cell.reply["ename"] == "KeyboardInterrupt"
    assert f"spin ({kernel.spin}:1)" in cell.text


def test_the_end_of_a_cell_that_another_magic_runs_does_not_end_the_trace(kernel):
    cell = kernel.run("%%fsprof\n%%capture caught\n%timeit -q -n1 -r1 spin()\nprint('inside'); spin()")
    assert cell.printed == ""
    files = {sample["args"]["file"] for sample in kernel.lab.trace(cell.path).samples()}
    assert {cell.name, "Cell unnumbered-1", "Cell %timeit"} <= files
    assert kernel.run("caught.stdout, caught.outputs").results == [{"text/plain": "('inside\\n', [])"}]


def test_no_file_is_lost_to_the_output(kernel):
    folder = kernel.lab.folder
    kernel.run("name = 'my trace'\n%reload_ext forksafe_prof")
    first = kernel.run("%%fsprof -o '{name}.json'\npwd")
    assert (first.path, first.results) == (str(folder / "my trace.json"), [{"text/plain": repr(str(folder))}])
    earlier = (folder / "my trace.json").read_bytes()
    second = kernel.run("%%fsprof -o 'my trace.json'\n1;")
    assert (second.path, second.results) == (first.path, [])
    assert second.printed == f"The trace that was there before is now {folder}/my trace.1.json\n"
    assert (folder / "my trace.1.json").read_bytes() == earlier
    third = kernel.run("%%fsprof -o own.json\nwith open('own.json', 'w') as file: file.write('mine')")
    assert (third.path, (folder / "own.json").read_text()) == (str(folder / "own.1.json"), "mine")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--rate fast", "'fast' is not a rate"),
        ("--rat 5", "--rat 5"),
        ("-o t.txt", "t.txt"),
        ("-o 'a", "quot"),
    ],
)
def test_a_bad_option_is_named_and_the_cell_does_not_run(kernel, options, words):
    cell = kernel.run(f"%%fsprof {options}\nprint('it ran')")
    assert (cell.reply["status"], cell.displays) == ("error", [])
    assert re.fullmatch(f"UsageError: %%fsprof: .*{words}.*\n", cell.printed)


def test_the_magic_can_be_called_by_name_as_an_exported_script_does(kernel):
    cell = kernel.run("body = 'by_name = 1'\nget_ipython().run_cell_magic('fsprof', '', body)\nby_name")
    assert cell.path and cell.results == [{"text/plain": "1"}]


def test_a_trace_displays_its_report_or_why_it_has_none(kernel):
    def shown(code):
        (result,) = kernel.run(code).results
        return result["text/plain"]

    assert shown("t = forksafe_prof.trace('t.json'); t") == "No trace: its `with` block has not run"
    assert kernel.run("with t: spin(); display(t)").text.startswith("Still tracing to ")
    assert f"spin ({kernel.spin}:3): {SPIN_LINE}" in shown("t")
    assert "has been replaced or removed" in shown("with forksafe_prof.trace('t.json'): pass\nt")
    failed = shown("os.mkdir('gone')\nwith forksafe_prof.trace('gone/t.json') as t: os.rmdir('gone')\nt")
    assert failed.startswith("No trace: no trace was written: cannot write ")
    kernel.lab.fsprof("recover", *kernel.lab.spools(), "-o", "recovered.json")


def test_a_kernel_that_is_traced_from_outside_has_its_cells_named(kernel):
    kernel.run("forksafe_prof.start()")
    commands = []
    cell = kernel.run(
        "print('ready')\nwhile not forksafe_prof.status()['collectors']: time.sleep(0.01)\nspin()",
        lambda: commands.append(kernel.lab.start_fsprof("trace", "-d", "5m", "-o", "outside.json")),
    )
    commands[0].process.send_signal(signal.SIGINT)
    commands[0].finish(None)
    kernel.run("forksafe_prof.stop()")
    files = {event["args"]["file"] for event in kernel.lab.trace("outside.json").samples()}
    assert {kernel.spin, cell.name} <= files


def test_the_terminal_shows_the_report_as_text(lab):
    require("IPython")
    command = [lab.python, "-m", "IPython", "--simple-prompt", "--no-banner", "--colors=nocolor"]
    shell = lab.spawn(*command, env={"IPYTHONDIR": lab.folder})
    shell.tell(f"%load_ext forksafe_prof\nimport time\n{SPIN}\n%%fsprof -o t.json\nspin()\n6 * 7\n\n")
    shown = shell.finish(timeout_s=120).stdout
    assert "Out[4]: 42" in shown and "<iframe" not in shown
    assert f"spin (Cell In[3]:3): {SPIN_LINE}" in shown
    assert "2 3" in lines_of_stacks(lab.trace("t.json"))


def test_cells_are_named_under_run_although_the_shell_has_dropped_its_history_by_its_exit(lab):
    require("IPython")
    command = [lab.python, "-m", "IPython", "--simple-prompt"]
    shell = lab.start_fsprof("run", "-o", "t.json", "--", *command, env={"IPYTHONDIR": lab.folder})
    shell.tell(f"import time\n{SPIN}\nspin()")
    shell.finish(timeout_s=120)
    assert {sample["args"]["file"] for sample in lab.trace("t.json").samples(name="spin")} == {"Cell In[2]"}


def test_a_program_that_embeds_a_shell_keeps_its_own_frames(lab):
    require("IPython")
    lab.run(
        f"""
        import time, forksafe_prof
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance(user_ns={{"time": time}})
        def serve(code): shell.run_cell(code, store_history=True)
        with forksafe_prof.trace("t.json"): serve({SPIN + "spin()"!r})
        """,
        env={"IPYTHONDIR": lab.folder},
    )
    trace = lab.trace("t.json")
    spin = trace.samples(name="spin")[0]
    assert spin["args"]["file"] == "Cell In[1]"
    assert any(within(serve, spin) for serve in trace.samples(name="serve"))


def test_the_cells_of_a_shell_that_is_killed_are_known_to_recover(lab):
    require("IPython")
    program = f"""
        import os, signal, time, forksafe_prof
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance(user_ns={{"time": time}})
        shell.run_cell({SPIN!r}, store_history=True)
        with forksafe_prof.trace("t.json"):
            shell.user_ns["spin"]()
            os.kill(os.getpid(), signal.SIGKILL)
    """
    lab.start(program, env={"IPYTHONDIR": lab.folder}).finish(-signal.SIGKILL)
    lab.fsprof("recover")
    hashes = {e["args"]["file"]: e["args"]["sha256"] for e in lab.trace("t.json").find(name="source_file")}
    assert hashes["Cell In[1]"] == hashlib.sha256(SPIN.rstrip().encode()).hexdigest()
