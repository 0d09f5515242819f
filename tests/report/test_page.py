"""The page in real headless Chromium, and the server behind `fsprof view`."""

import contextlib
import importlib.util
import json
import shutil
import signal
import socket
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest

from tests.perfetto import screenshot
from tests.report.made_up import MadeUp, starved
from tests.report.sampled import busy_job
from tests.report.test_launches import gpu_bound
from tests.report.test_tables import hung_with_a_helper
from tests.report.test_thinned import leave_out


@pytest.fixture(scope="module")
def launch():
    """Starts a Chromium that can reach only these ports of loopback."""
    chromium = next(filter(None, map(shutil.which, screenshot.CHROMIUM_NAMES)), None)
    if not chromium or not importlib.util.find_spec("playwright"):
        pytest.skip("needs Chromium on PATH, and: pip install playwright")
    from playwright.sync_api import sync_playwright

    def start(*ports):
        rules = [*(f"MAP 127.0.0.1:{port} 127.0.0.1:{port}" for port in ports), "MAP * ~NOTFOUND"]
        flags = [*screenshot.CHROMIUM_FLAGS, f"--host-resolver-rules={', '.join(rules)}", "--no-proxy-server"]
        return contextlib.closing(playwright.chromium.launch(executable_path=chromium, args=flags))

    with sync_playwright() as playwright:
        yield start


@pytest.fixture(scope="module")
def browser(launch):
    with launch() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """It fails the test on any error in the page, a blocked request included."""
    errors = []
    with contextlib.closing(browser.new_context(service_workers="block")) as context:
        context.set_default_timeout(screenshot.TIMEOUT_MS)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        yield page
    assert errors == []


def show(lab, page, trace, *flags):
    trace.save(lab.folder / "t.json")
    lab.fsprof("report", "t.json", "--html", "t.html", *flags)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((lab.folder / "t.html").as_uri())
    assert requests == [page.url]


def frame(page, name):
    return page.locator(f'#flame g[name^="{name}"]')


def width(page, name):
    return float(frame(page, name).get_attribute("width"))


def test_from_a_finding_to_the_flame_graph_with_search_and_zoom(lab, page):
    trace = starved()
    for name, value in (("CPU (%)", 95), ("memory (MB)", 1500)):
        trace.events.append({"ph": "C", "name": name, "pid": 2, "ts": 0, "args": {"value": value}})
    show(lab, page, trace)
    assert page.inner_text(".finding h3").startswith("1. 90% of step time waits for data")
    rows = [row.split("\n") for row in page.locator(".process:not(.axis)").all_inner_texts()]
    assert rows == [["train.py", "1", "10%"], ["loader 0", "2", "95%", "1.5 GB"], ["loader 1", "3", "100%"]]

    page.click(".process >> text=train.py")
    assert "wait for data 90%" in page.inner_text("#split")
    assert width(page, "SimpleQueue.get") == pytest.approx(0.9 * width(page, "all"))
    page.select_option("#measure", "running")
    assert frame(page, "SimpleQueue.get").count() == 0
    page.select_option("#measure", "all")

    page.click("text=Show in flame graph")
    assert page.inner_text("#roles [aria-pressed=true]") == "loader * (2)"
    assert page.inner_text("#matches") == "95% of the graph matches"
    page.fill("#search", "FLIP (")
    assert page.inner_text("#matches") == "5% of the graph matches"
    frame(page, "flip").hover()
    assert "5% of the graph: 200 ms running, 0 s waiting" in page.inner_text("#tip")
    frame(page, "flip").click()
    assert width(page, "flip") == pytest.approx(width(page, "all"))
    page.click("#reset")
    assert width(page, "flip") == pytest.approx(0.05 * width(page, "all"))


def test_the_page_has_a_models_phases_modules_operators_and_launches(lab, page):
    show(lab, page, gpu_bound(range(3, 9)))

    def cells(place, text):
        return page.locator(f"{place} tr:has-text('{text}') td").all_inner_texts()

    assert "forward 2%" in page.inner_text("#split")
    assert cells("#tables", "aten::mm") == ["aten::mm", "20", "8 ms", "400 µs"]
    assert cells("#tables table:has-text('Modules')", "head (M)") == ["head (M)", "1%", "1%", "24 ms"]
    for cause in "aten::mm", "head (M)", "main (train.py:3)":
        assert cells("#gpus", cause) == [cause, "1.2 s", "0 s"]


def test_names_stay_text(lab, page):
    name = "</script><img src=x onerror=alert(1)><!--<script>$data &amp \u2028\udc80\"'"
    trace = starved(name, name)
    trace.process(9, name, outcome="failed", reason=name)
    show(lab, page, trace)
    page.locator("#flame g").nth(2).hover()
    for place in (".finding h3", ".finding.free li", ".process .name", ".absent", "#roles", "td", "#tip"):
        assert name[:-4] in page.locator(place).first.text_content()
    page.wait_for_selector("#flame div:has-text('onerror=alert(1)')")
    assert page.locator("img").count() == 0 and page.locator("script").count() == 3


def test_lines_come_with_their_source_as_text_and_native_cpu_counts_as_running(lab, page):
    source = "query('</script><img src=x onerror=alert(1)>')"
    (lab.folder / "job.py").write_text("\n" * 9 + source)
    show(lab, page, busy_job(lab.folder / "job.py"))
    cells = page.locator("#lines tr:has-text('job.py:10') td").all_inner_texts()
    assert cells == ["query (job.py:10)", source, "0%", "20%", "61%", "0 s", "700 ms", "400 ms", "lock"]
    assert page.locator("img").count() == 0 and "polars-*" in page.inner_text("#tables")
    page.select_option("#measure", "running")
    assert width(page, "query") == pytest.approx(700 / 1050 * width(page, "all"))
    frame(page, "query").hover()
    assert "native threads ran for 700 ms meanwhile" in page.inner_text("#tip")


def test_the_page_tells_of_an_unfinished_step_and_gives_an_idle_helper_a_line(lab, page):
    show(lab, page, hung_with_a_helper())
    assert "(longest 9.8 s, unfinished)" in page.inner_text("#split")
    assert "9.8 s (98%) in an unfinished last step" in page.inner_text("#split")
    assert width(page, "final_eval") == pytest.approx(0.98 * width(page, "all"))
    assert page.inner_text("#shares") == "Shares in the tables are of the 10 s that were recorded."
    assert page.locator("#roles button:visible").all_inner_texts() == ["train.py"]
    assert page.inner_text("#idle").startswith("Idle: resource tracker: 10 s in all; waited in socket.accept")


def test_the_page_says_which_stretch_it_shows_and_what_was_left_out(lab, page):
    show(lab, page, leave_out(starved(), 1500, lambda name: name == "ProfilerStep"), "--from", "1s")
    assert page.inner_text("#about").startswith("from 1 s to 2 s of 2 s")
    assert page.locator("#ticks span").first.inner_text() == "1 s"
    assert "about 5 events from 1 s to 1.5 s are left out" in page.inner_text("#notes")
    page.locator("#roles button", has_text="train.py").click()
    assert page.inner_text("#split").startswith("5 whole steps of 100 ms in the last 0.5 s")


def test_a_page_of_256_processes_stays_small(lab, page):
    trace = MadeUp()
    trace.stacks(trace.process(1, "pool.py"), 0, ("main;ApplyResult.wait", 2000, 0))
    for pid in range(2, 257):
        trace.process(pid, f"ForkPoolWorker-{pid}", 1)
        trace.stacks(pid, 0, *((f"worker;task{n % 7};part{(n * pid) % 900}", 50, 40) for n in range(40)))
    show(lab, page, trace)
    assert page.locator(".process svg").count() == 256 and page.locator("#roles button").count() == 2
    assert page.locator("*").count() < 6000 and (lab.folder / "t.html").stat().st_size < 1e6
    assert "of the job's time goes to" in page.inner_text("#findings")


def test_a_trace_with_nothing_in_it_says_so(lab, page):
    trace = MadeUp()
    trace.process(1, "train.py", outcome="busy", reason="it was recording another capture")
    show(lab, page, trace)
    assert "Data is missing for 1 process" in page.inner_text("#findings") and page.is_hidden("#detail")


def start_view(lab, *flags):
    starved().save(lab.folder / "t.json")
    view = lab.start_fsprof("view", "t.json", *flags)
    return view, view.hear().removeprefix("Open ")


def test_the_link_opens_the_full_trace_in_perfetto(lab, launch, perfetto):
    with screenshot.serve(MadeUp().save(lab.folder / "empty.json")) as port:
        _, url = start_view(lab, "--perfetto", f"http://127.0.0.1:{port}/")
        with launch(port, urlsplit(url).port) as browser:
            page = browser.new_page(service_workers="block")
            page.context.set_default_timeout(screenshot.TIMEOUT_MS)
            # This build of the UI opens a trace of its own once it has asked this.
            page.context.add_init_script(
                "const real = fetch;"
                "fetch = (url, ...rest) =>"
                "  url === '/vizviewer_info' ? new Promise(() => {}) : real(url, ...rest)"
            )
            page.goto(url)
            with page.expect_popup() as opened:
                page.click("text=Open in Perfetto")
            opened.value.wait_for_function("() => window.app?.trace && !app.isLoadingTrace")
            count = """async () => {
                const found = await app.trace.engine.query("select count(*) as n from slice");
                return Number(found.firstRow({n: 0}).n);
            }"""
            assert opened.value.evaluate(count) == len(starved().events)


def test_the_server_is_on_loopback_and_serves_nothing_else(lab):
    (lab.folder / "private.txt").write_text("private")
    view, url = start_view(lab)
    address = urlsplit(url)
    assert f"ssh -N -L {address.port}:127.0.0.1:{address.port} " in view.hear()
    assert [found.laddr for found in psutil.Process(view.pid).net_connections()] == [
        ("127.0.0.1", address.port)
    ]

    def get(path):
        with contextlib.closing(HTTPConnection("127.0.0.1", address.port)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read()

    assert get(address.path)[0] == 200
    assert get(f"{address.path}trace/0") == (200, (lab.folder / "t.json").read_bytes())
    for name in ("private.txt", "t.json", "../private.txt", "trace/1", "trace/../private.txt"):
        assert get(address.path + name)[0] == get(f"/{name}")[0] == 404
    assert get("/")[0] == get("/trace/0")[0] == get("/wrong/trace/0")[0] == 404
    view.process.send_signal(signal.SIGINT)
    assert view.finish().stderr == ""


def test_view_names_a_port_that_is_taken_and_a_bad_file(lab):
    starved().save(lab.folder / "t.json")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = lab.fsprof("view", "t.json", "--port", taken.getsockname()[1], code=1)
    assert "Address already in use. Try another --port" in done.stderr
    assert "No such file" in lab.fsprof("view", "gone.json", code=1).stderr
    view = lab.start_fsprof("view", "t.json", "--json")
    assert set(json.loads("".join(view.hear() for _ in range(5)))) == {"url", "port", "forward"}


@pytest.mark.parametrize("flags", [[], ["--no-source"]])
def test_the_served_page_has_source_unless_it_is_asked_not_to(lab, flags):
    (lab.folder / "job.py").write_text("\n" * 9 + "token = 1")
    busy_job(lab.folder / "job.py").save(lab.folder / "t.json")
    url = urlsplit(lab.start_fsprof("view", "t.json", *flags).hear().removeprefix("Open "))
    with contextlib.closing(HTTPConnection(url.netloc)) as connection:
        connection.request("GET", url.path)
        served = connection.getresponse().read()
    assert b"job.py" in served and (b"token = 1" in served) != bool(flags)
