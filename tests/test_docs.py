"""The manual's self-contained examples run as they are printed."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_examples_that_import_what_they_use(tmp_path):
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    examples = re.findall(r"^```python\n(import .*?)^```", text, re.DOTALL | re.MULTILINE)
    assert len(examples) >= 5
    # In a process of their own, because they register blocks.
    script = "\n".join(f"exec({example!r}, {{'__name__': 'example'}})" for example in examples)
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
