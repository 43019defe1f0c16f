"""`pytest tests/devices/on_device` alone shows the tests one by one, and runs them on CUDA if there is any."""

import subprocess
import sys
from pathlib import Path


def test_robench_on_a_simulated_gpu(tmp_path):
    folder = Path(__file__).with_name("on_device")
    command = [sys.executable, "-m", "pytest", folder, "--basetemp", tmp_path / "runs", "-p", "no:cacheprovider"]
    ran = subprocess.run(command, cwd=folder.parents[2], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr


def test_the_command_line_turns_on_the_mps_fallback_before_torch_reads_it(monkeypatch):
    monkeypatch.delenv("PYTORCH_ENABLE_MPS_FALLBACK", raising=False)
    code = """
import os, sys
from robench.cli import main
try:
    main()
finally:
    print(os.environ["PYTORCH_ENABLE_MPS_FALLBACK"], "torch" in sys.modules)
"""
    ran = subprocess.run([sys.executable, "-c", code, "--version"], capture_output=True, text=True)
    assert ran.stdout.splitlines()[-1] == "1 False"
