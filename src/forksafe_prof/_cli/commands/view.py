"""fsprof view"""

import contextlib
import getpass
import os
import shlex
import socket
import sys
from typing import BinaryIO
from urllib.parse import urlsplit

import click

from forksafe_prof._base.errors import FsprofError, describe
from forksafe_prof._cli import options, terminal
from forksafe_prof._cli.progress import analysis_progress
from forksafe_prof._cli.stretch_options import stretch_options
from forksafe_prof._report.loading import open_job
from forksafe_prof._report.page import make_page
from forksafe_prof._report.server import ADDRESS, PageServer
from forksafe_prof._report.stretch import Wanted, select


def _check_url(ctx: click.Context, parameter: click.Parameter, value: str) -> str:
    with contextlib.suppress(ValueError):
        if (parts := urlsplit(value)).scheme in ("http", "https") and parts.hostname:
            return value
    raise click.BadParameter(f"{value!r} is not an http or https address")


@click.command("view")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=options.FILE)
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="PORT", help="[default: a free one]"
)
@click.option(
    "--perfetto",
    metavar="URL",
    default="https://ui.perfetto.dev",
    show_default=True,
    callback=_check_url,
    help="Where your browser finds Perfetto's UI.",
)
@stretch_options
@options.no_source_option
@options.json_option
def command(
    files: tuple[str, ...], port: int, perfetto: str, stretch: Wanted, no_source: bool, as_json: bool
) -> None:
    """Serve the report's page on loopback until Ctrl-C, with a link that opens the trace in Perfetto."""
    with contextlib.ExitStack() as stack:
        traces = [stack.enter_context(_open(file)) for file in files]
        server = stack.enter_context(PageServer(port, traces))
        names = dict(zip(server.traces, map(os.path.basename, files), strict=True))
        with analysis_progress() as progress, open_job(files, progress) as whole:
            job = select(whole, stretch)
            server.page = make_page(job, {"perfetto": perfetto, "traces": names}, with_source=not no_source)
        forward = _forward_line(server.server_port)
        with contextlib.suppress(KeyboardInterrupt):
            if as_json:
                terminal.print_json(
                    {"url": server.url, "port": server.server_port, "forward": forward}, sys.stdout
                )
            else:
                terminal.write_line(f"Open {server.url}", sys.stdout)
                terminal.write_line(
                    f"If your browser is on another machine, first run there: {forward}", sys.stdout
                )
                terminal.write_line("Ctrl-C stops the server.", sys.stdout)
            server.serve_forever()


def _open(path: str) -> BinaryIO:
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise FsprofError(f"cannot serve {path}: it is not a regular file. Save it to one first")
    try:
        return open(path, "rb")
    except OSError as error:
        raise FsprofError(f"cannot read {path}: {describe(error)}") from None


def _forward_line(port: int) -> str:
    host = socket.gethostname()
    with contextlib.suppress(KeyError, OSError):  # a container's uid may have no name
        host = f"{getpass.getuser()}@{host}"
    return shlex.join(["ssh", "-N", "-L", f"{port}:{ADDRESS}:{port}", host])
