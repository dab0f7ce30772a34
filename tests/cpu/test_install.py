"""Which of JAX's builds `make` installs for a driver."""

import os
import shutil
import subprocess

import pytest

from tests.helpers import ROOT

# As the real one, which before version 510 knows no compute_cap.
SMI = """#!/bin/sh
case "$*" in
    *compute_cap*) [ -n "{capability}" ] || {{ echo 'Field "compute_cap" is not valid'; exit 2; }}
        echo "{driver}, {capability}";;
    *) echo "{driver}";;
esac
"""


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("driver", "capability", "extras", "too_old"),
    [
        ("580.65.06", "9.0", "[demo,cuda]", False),
        ("580.65.06", "7.0", "[demo,cuda12]", False),
        ("525.60.13", "8.6", "[demo,cuda12]", False),
        ("520.61.05", "8.6", "[demo]", True),
        ("470.82.01", "", "[demo]", True),
        ("No devices were found", "", "[demo]", False),
    ],
)
def test_cuda_is_installed_only_if_the_driver_runs_it(
    driver, capability, extras, too_old, tmp_path
):
    (smi := tmp_path / "nvidia-smi").write_text(SMI.format(driver=driver, capability=capability))
    smi.chmod(0o755)
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    command = ["make", "--dry-run", "demo", f"VENV={tmp_path}/venv"]
    plan = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
    assert f'".{extras}"' in plan
    assert (f"525 or later, and this one is {driver}." in plan) == too_old
