import concurrent.futures
import io
import threading
import time

import pytest

from fluxlike.runtime.progress import wait_for


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_wait_says_why_in_a_terminal_and_not_in_a_log(is_terminal, monkeypatch):
    future = concurrent.futures.Future()
    finish = threading.Timer(5 if is_terminal else 0.05, future.set_result, ["done"])

    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

        def write(self, text):
            if not future.done():
                finish.cancel()
                future.set_result("done")
            return super().write(text)

    monkeypatch.setattr("sys.stderr", stream := Stream())
    finish.start()
    assert wait_for(future, "compiling", time.monotonic() - 2) == "done"
    assert ("compiling" in stream.getvalue()) == is_terminal
