"""Images and folders whose names are Latin-1 bytes, as old archives unpack them."""

import json
import os
import sys

import pytest

import attnzoo

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")


@pytest.fixture
def latin(tiny, tmp_path):
    """`tiny` as a file, with the options that name its renamed folders."""
    for old, new in [
        ("test/3.png", b"test/caf\xe9.png"),
        ("test/4.png", b"test/caf\xe8.png"),
        ("train/0.png", b"train/no\xebl.png"),
        ("test", b"\xe9t\xe9"),
        ("train", b"for\xeat"),
    ]:
        (tmp_path / old).rename(tmp_path / os.fsdecode(new))
    (tmp_path / "tiny.yaml").write_text(json.dumps(tiny | {"steps": 1}))
    return ["--data", os.fsdecode(b"for\xeat"), "--test-data", os.fsdecode(b"\xe9t\xe9")]


def test_scores_spell_such_names_out(cli, tmp_path, latin):
    command = ("eval", "bicubic", "--scale", 2, "--data", latin[-1])
    assert r"\xe9t\xe9" in cli(*command, "--save", "scores.csv").out
    assert r"\xe9t\xe9,caf\xe9.png," in (tmp_path / "scores.csv").read_text("utf-8")
    (scored,) = json.loads(cli(*command, "--json").out)["sets"]
    assert [image["name"] for image in scored["images"]] == [r"caf\xe8.png", r"caf\xe9.png"]


def test_an_ablation_reports_them(cli, tmp_path, latin):
    out = tmp_path / "out"
    quick = ("--seed", 0, "--set", "diagnostics=false", "--set", "latency_size=8")
    with attnzoo.use_backend("portable"):
        done = cli("ablate", "tiny.yaml", "--attention", "window", "-o", out, *quick, *latin)
    assert done.status == 0 and r"on for\xeat" in done.out and r"\xe9t\xe9" in done.out
    written = {path.name: path.read_text("utf-8") for path in out.glob("[rs]*.*")}
    assert r"caf\xe9.png" in written["results.html"]
    assert r"{\textbackslash}xe9t" in written["results.tex"]
    assert all(r"\xe9t\xe9" in written[name] for name in ("runs.csv", "sets.csv"))
    assert r"\\xe9t\\xe9" in written["results.md"]
    record = json.loads((out / "window/seed-0/run.json").read_text("utf-8"))
    assert record["identity"]["data"][-1].startswith("no\udcebl.png:")  # as 0.2.1 recorded it


def test_such_an_output_folder_is_refused_before_any_step(cli, tmp_path, latin):
    done = cli("train", "tiny.yaml", "-o", os.fsdecode(b"r\xe9sultats"), *latin)
    assert done.status == 1 and r"error: r\xe9sultats" in done.err and "not UTF-8" in done.err
    assert not list(tmp_path.rglob("log.jsonl"))
