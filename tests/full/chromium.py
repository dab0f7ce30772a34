"""Headless Chromium, and a server on the loopback address for it to read."""

import contextlib
import os
import shutil
import threading

import pytest
from playwright.sync_api import sync_playwright

QUIET = "--disable-quic --disable-background-networking --disable-component-update".split()
PHONE = {"viewport": {"width": 320, "height": 568}, "is_mobile": True, "has_touch": True}


@contextlib.contextmanager
def launched(*flags):
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.fail("install Chromium, or set CHROMIUM to the path of its program")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, *flags])


@contextlib.contextmanager
def serving(server):
    """Run an HTTP server in a thread, and give its address."""
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()
