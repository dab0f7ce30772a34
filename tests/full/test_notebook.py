"""Reading back inside a real Jupyter kernel, whose cells run in its event loop."""

import pytest
from jupyter_client.manager import run_kernel

CELL = """
import warnings, fluxlike as fl
warnings.simplefilter("error", UserWarning)
await fl.ready()
x = fl.cpu([1.0, 2.0])
print((await fl.read_async(x)).tolist(), fl.read(x).tolist())
"""


@pytest.mark.filterwarnings("ignore")  # Jupyter's own
def test_both_reads_work_in_a_notebook_without_a_warning():
    printed = []
    with run_kernel(kernel_name="python3") as client:
        reply = client.execute_interactive(
            CELL, timeout=120, output_hook=lambda m: printed.append(m["content"].get("text", ""))
        )
    assert reply["content"]["status"] == "ok", reply["content"]
    assert "[1.0, 2.0] [1.0, 2.0]" in "".join(printed)
