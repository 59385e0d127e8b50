"""The linters run as a test, so that they use the time in which the timed jobs sleep."""

import subprocess
import sys

import pytest

from tests.launchers.launching import ROOT


@pytest.mark.untimed
@pytest.mark.long
@pytest.mark.timeout(900)
def test_ruff_mypy_and_the_import_contracts_pass():
    pytest.importorskip("ruff", reason="the environments of `make versions` have no linters")
    command = ["make", "lint", f"VENV={sys.prefix}", "READY="]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
