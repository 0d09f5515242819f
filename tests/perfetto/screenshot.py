"""Save a picture of a trace in the Perfetto UI: `python -m tests.perfetto.screenshot TRACE OUT.png`.

Needs `pip install playwright`, Chromium on PATH and the files that `tests.perfetto.fetch` fetches.
"""

import argparse
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from .engine import web_dist

CHROMIUM_NAMES = ["chromium", "chromium-browser", "google-chrome"]
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
TIMEOUT_MS = 120_000


@contextmanager
def serve(trace: Path) -> Iterator[int]:
    """Serve the UI on a free loopback port, with the routes from which this build opens a trace by itself."""
    routes = {"/localtrace": trace.read_bytes(), "/vizviewer_info": b"{}", "/file_info": b"{}"}

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self) -> None:
            if self.path not in routes:
                super().do_GET()
                return
            self.send_response(200)
            self.send_header("Content-Length", str(len(routes[self.path])))
            self.end_headers()
            self.wfile.write(routes[self.path])

        def log_message(self, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=str(web_dist()))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def screenshot(trace: Path, out: Path, chromium: str, width: int, height: int) -> None:
    from playwright.sync_api import sync_playwright

    with serve(trace) as port, sync_playwright() as playwright:
        # The UI loads analytics and probes for a local trace processor: let it reach only our server.
        only_us = f"--host-resolver-rules=MAP 127.0.0.1:{port} 127.0.0.1:{port}, MAP * ~NOTFOUND"
        browser = playwright.chromium.launch(
            executable_path=chromium,
            args=[*CHROMIUM_FLAGS, only_us, "--no-proxy-server"],
            chromium_sandbox=os.geteuid() != 0,  # Chromium cannot start its sandbox as root.
        )
        page = browser.new_page(viewport={"width": width, "height": height}, service_workers="block")
        page.set_default_timeout(TIMEOUT_MS)
        page.add_init_script("localStorage.setItem('cookieAck', 'true')")
        page.goto(f"http://127.0.0.1:{port}/?hideSidebar=true")
        # A trace that does not load brings up a dialog.
        page.wait_for_function(
            "() => document.querySelector('.pf-modal-dialog') || window.app?.trace && !app.isLoadingTrace"
        )
        if dialog := page.query_selector(".pf-modal-dialog"):
            raise SystemExit(f"Perfetto did not open {trace}: {dialog.inner_text()}")
        page.evaluate("waitForPerfettoIdle()")
        page.evaluate("app.trace.commands.runCommand('dev.perfetto.ExpandAllGroups')")
        page.evaluate("app.raf.scheduleFullRedraw(); waitForPerfettoIdle(500)")
        page.screenshot(path=out)
        browser.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--width", type=int, default=1600)
    parser.add_argument("--height", type=int, default=900, help="tracks below this height are cut off")
    args = parser.parse_args()
    chromium = next(filter(None, map(shutil.which, CHROMIUM_NAMES)), None)
    if chromium is None:
        parser.error("Chromium is not on PATH")
    if not (web_dist() / "index.html").is_file():
        parser.error(f"no Perfetto UI in {web_dist()}: run `python -m tests.perfetto.fetch`")
    if not args.trace.is_file():
        parser.error(f"no such file: {args.trace}")
    screenshot(args.trace, args.out, chromium, args.width, args.height)


if __name__ == "__main__":
    main()
