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
    for number, example in enumerate(examples):
        (tmp_path / f"example{number}.py").write_text(example, encoding="utf-8")
    script = "\n".join(f"import example{number}" for number in range(len(examples)))
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]


def test_links_lead_to_files_and_headings():
    folders = (ROOT, ROOT / "docs", ROOT / "restorers" / "shipped")
    texts = {page: page.read_text("utf-8") for folder in folders for page in folder.glob("*.md")}
    broken = []
    for page, text in texts.items():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / path).resolve() if path else page
            headings = re.findall(r"^#+ (.+)", texts.get(target, ""), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, path, anchor))
    assert broken == []
