import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_kernels_compile_without_gpu_once_for_all_sizes_and_without_races():
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_without_gpu.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    first, *later = map(int, done.stdout.split())
    assert first > 30
    assert later == [first, first]
