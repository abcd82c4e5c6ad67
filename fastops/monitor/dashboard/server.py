"""Serves the page. It only reads the logs, so nothing that it does reaches a run."""

import asyncio
import ipaddress
import os
import socket
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bokeh.application import Application
from bokeh.application.handlers.function import FunctionHandler
from bokeh.server.tornado import BokehTornado
from bokeh.server.util import create_hosts_allowlist
from tornado.httpserver import HTTPServer
from tornado.ioloop import IOLoop
from tornado.netutil import bind_sockets

from fastops.monitor.dashboard.page import show
from fastops.monitor.history import History
from fastops.monitor.log_file import FILE_NAME, RunError


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """A folder with no log, in it or just below it, is a run that has yet to start."""
    runs: list[Path] = []
    for path in paths:
        folder = path.parent if path.name == FILE_NAME else path
        if not os.path.isdir(folder):
            raise RunError(f"{folder}: {'not a folder' if os.path.exists(folder) else 'no such folder'}")
        below = sorted(log.parent for log in folder.glob(f"*/{FILE_NAME}"))
        runs += [folder, *below] if os.path.exists(folder / FILE_NAME) or not below else below
    return list({run.resolve(): run for run in runs}.values())


def _listen(host: str, port: int) -> list[socket.socket]:
    if not 0 <= port < 2**16:
        raise RunError(f"--port is {port}; expected 0 to 65535")
    try:
        return bind_sockets(port, host)
    except OSError as error:
        raise RunError(f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port") from None


async def _run(histories: list[History], sockets: list[socket.socket], host: str, origins: Sequence[str]) -> None:
    address, port = sockets[0].getsockname()[:2]
    is_open = not ipaddress.ip_address(address).is_loopback
    shown = socket.gethostname() if ipaddress.ip_address(address).is_unspecified else host
    shown = "localhost" if ":" in shown else shown  # Bokeh's origins cannot be IPv6 addresses.
    own = [f"{name}:{port}" for name in ("localhost", "127.0.0.1", shown)]
    try:
        allowed = create_hosts_allowlist([*own, *origins], port)
    except ValueError as error:
        raise RunError(f"--origin takes HOST:PORT ({error})") from None
    page = Application(FunctionHandler(partial(show, histories)))
    application = BokehTornado({"/": page}, extra_websocket_origins=allowed)
    application.initialize(IOLoop.current())
    HTTPServer(application).add_sockets(sockets)
    application.start()
    warning = " It has no password: anyone who can reach that port sees the runs." * is_open
    print(f"The dashboard is at http://{shown}:{port}/ until Ctrl-C.{warning}", flush=True)
    await asyncio.Event().wait()


def serve(paths: Sequence[Path], host: str, port: int, origins: Sequence[str]) -> None:
    histories = [History(folder) for folder in find_runs(paths)]
    sockets = _listen(host, port)
    for history in histories:  # A long log is read once, here, for all browsers.
        print(f"Reading {history.folder}", file=sys.stderr)
        history.poll()
    asyncio.run(_run(histories, sockets, host, origins))
