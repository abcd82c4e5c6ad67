"""Serves the page. It only reads the logs, so nothing that it does reaches a run."""

import asyncio
import ipaddress
import socket
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from bokeh.application import Application
from bokeh.application.handlers.function import FunctionHandler
from bokeh.core.validation import silence
from bokeh.core.validation.warnings import EMPTY_LAYOUT
from bokeh.resources import Resources
from bokeh.server.tornado import BokehTornado
from bokeh.server.util import create_hosts_allowlist
from tornado.httpserver import HTTPServer
from tornado.ioloop import IOLoop
from tornado.netutil import bind_sockets

from fastops.monitor.dashboard.page import show
from fastops.monitor.dashboard.runs import Runs
from fastops.monitor.log_file import RunError


class _Application(BokehTornado):
    def resources(self, *arguments: Any, **options: Any) -> Resources:
        """Bokeh would also send MathJax, WebGL and its tables, which only slow the page's opening."""
        return super().resources(*arguments, **options).clone(components=["bokeh", "bokeh-widgets"])


def _listen(host: str, port: int) -> list[socket.socket]:
    if not 0 <= port < 2**16:
        raise RunError(f"--port is {port}; expected 0 to 65535")
    try:
        return bind_sockets(port, host)
    except OSError as error:
        raise RunError(f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port") from None


async def _run(runs: Runs, sockets: list[socket.socket], host: str, origins: Sequence[str]) -> None:
    address, port = sockets[0].getsockname()[:2]
    is_open = not ipaddress.ip_address(address).is_loopback
    shown = socket.gethostname() if ipaddress.ip_address(address).is_unspecified else host
    shown = "localhost" if ":" in shown else shown  # Bokeh's origins cannot be IPv6 addresses.
    own = [f"{name}:{port}" for name in ("localhost", "127.0.0.1", shown)]
    try:
        allowed = create_hosts_allowlist([*own, *origins], port)
    except ValueError as error:
        raise RunError(f"--origin takes HOST:PORT ({error})") from None
    page = Application(FunctionHandler(partial(show, runs)))
    application = _Application({"/": page}, extra_websocket_origins=allowed)
    application.initialize(IOLoop.current())
    HTTPServer(application).add_sockets(sockets)
    application.start()
    warning = " It has no password: anyone who can reach that port sees the runs." * is_open
    print(f"The dashboard is at http://{shown}:{port}/ until Ctrl-C.{warning}", flush=True)
    await asyncio.Event().wait()


def serve(paths: Sequence[Path], host: str, port: int, origins: Sequence[str]) -> None:
    runs, sockets = Runs(paths), _listen(host, port)
    runs.poll()  # Long logs are read before the address is given, so that the page opens at once.
    silence(EMPTY_LAYOUT)  # There are no charts until a run has started.
    asyncio.run(_run(runs, sockets, host, origins))
