"""The manual's examples run, its links resolve, and it leaves out no public name or key."""

import re
import subprocess
import sys
from pathlib import Path

import attnzoo
import restorers
from restorers.ablation.config import AblationConfig
from restorers.configs.reading import checked, read_values
from restorers.training.config import TrainConfig

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES = sorted({*MANUAL, *ROOT.glob("*.md"), *(ROOT / "restorers" / "shipped").glob("*.md")})
TEXT = "\n".join(page.read_text("utf-8") for page in MANUAL)


def examples(language):
    return re.findall(rf"^```{language}\n(.*?)^```", TEXT, re.DOTALL | re.MULTILINE)


def prose(page):
    """Without code, whose comments look like headings."""
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


def test_examples_that_import_what_they_use(tmp_path):
    whole = [example for example in examples("python") if example.startswith("import ")]
    assert len(whole) >= 5
    # In a process of their own, because they register blocks.
    for number, example in enumerate(whole):
        (tmp_path / f"example{number}.py").write_text(example, encoding="utf-8")
    script = "\n".join(f"import example{number}" for number in range(len(whole)))
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]


def test_configs_are_accepted(tmp_path):
    assert len(examples("yaml")) >= 3
    for example in examples("yaml"):
        (tmp_path / "config.yaml").write_text(example, encoding="utf-8")
        _, values = read_values(tmp_path / "config.yaml")
        checked(AblationConfig if "rows" in values else TrainConfig, values)


def test_links_lead_to_files_and_headings():
    broken = [
        (page.name, target.name, anchor)
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {target for target, _ in links(MANUAL[0])}
    assert [page.name for page in MANUAL[1:] if page.resolve() not in listed] == []


def test_every_public_name_and_config_key_is_mentioned():
    code = " ".join(span for page in MANUAL for span in re.findall(r"`(.+?)`", prose(page)))
    names = {*attnzoo.__all__, *attnzoo.ops.__all__, *restorers.__all__}
    keys = {*TrainConfig.known_keys(), *AblationConfig.known_keys()}
    assert (names | keys) - set(re.findall(r"\w+", " ".join([code, *examples("python")]))) == set()
