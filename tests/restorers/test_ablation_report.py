"""The report's files, from made-up scores whose right presentation is known."""

import base64
import html
import io
import json
import os
import re
import shutil
import subprocess
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import stats
from scipy.spatial.distance import pdist

from restorers.ablation import curves, plots
from restorers.ablation.captions import Conditions
from restorers.ablation.config import AblationConfig
from restorers.ablation.crops import Crop, Square, most_detailed
from restorers.ablation.latex import escaped, latex
from restorers.ablation.report import write_report
from restorers.ablation.results import summarise
from restorers.ablation.statistics import seed_gains
from restorers.ablation.tables import as_records, terminal_tables
from restorers.terminal import print_table

MARKUP = r"""=1+1|<img src=x id="typed">$\frac{&%#_~^--[b]"""
LONG = "_a label that goes on and on, as labels do (window_size=16, α=0.5), seventy long"
PAIR = {"w8": [30.0, 30.2, 30.1], "tea": [30.2, 30.41, 30.29]}
SCORES = PAIR | {LONG: [30.6, 29.9, 30.2]}


def made_up(folder, scores=SCORES, sets=("Set5", MARKUP)):
    seeds = range(len(next(iter(scores.values()))))
    rows = {
        label: {"name": "none" if label == "none" else "window", "note": MARKUP} for label in scores
    }
    study = AblationConfig(rows=rows, seeds=seeds, steps=100, data=f"photos/{MARKUP}")
    runs = [("bicubic", None, 28.0)]
    runs += [(label, seed, scores[label][seed]) for seed in seeds for label in scores]
    records = [
        {"attention": label, "seed": seed, "test_set": name}
        | {"psnr": psnr * (1 + place / 10), "ssim": psnr / 40, "tiled": 0, "is_part": False}
        for label, seed, psnr in runs
        for place, name in enumerate(sets)
    ]
    measured_with = {"backend": "cpu", "dtype": "float32", "mode": "eager", "device": "cpu"}
    costs = {
        label: {"params": 1000 * n, "macs": 10**8 * n, "latency_ms": 2.0 * n, "peak_memory_mb": n}
        | measured_with
        | {"input_size": "1x3x8x8"}
        for n, label in enumerate(["bicubic", *scores])
    }
    properties = {
        label: {"window_size": "8", "symmetries": "translation", "complexity": "O(N·w²)"}
        | {"shift_error": 0.1**n, "turn_error": 0.1, "flip_error": 0.1}
        | {"ntk": 1e4 * n or np.inf, "srga": 4 - n / 10}
        for n, label in enumerate(scores)
    }
    setting = Conditions("×2 super-resolution", "Y", {LONG: MARKUP} if LONG in scores else {})
    ablation = summarise(study, setting, records, costs, properties, folder)
    logs = [
        {"attention": label, "seed": seed, "step": step, "loss": 1 / psnr + 1 / step}
        | ({"val_psnr": psnr - 50 / step} if step % 50 == 0 else {})
        for label, seed, psnr in runs[1:]
        for step in range(10, 101, 10)
    ]
    png = Square(0, 0, 4).cut(np.arange(48, dtype=np.uint8).reshape(4, 4, 3))
    crops = [(MARKUP, [Crop(label, png, 30.0) for label in scores])]
    return ablation, pd.DataFrame(logs), crops


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report") / MARKUP
    folder.mkdir()
    write_report(*made_up(folder))
    return folder


def svg_texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).iterfind(".//{*}text")]


@pytest.mark.parametrize(
    ("scores", "finding"),
    [
        (PAIR, "tea beats w8 by 0.200 dB (95% interval +0.175 to +0.225), at 2.00× its latency."),
        (SCORES | {"best": [31.0, 31.21, 31.09]}, "best beats w8 by 1.000 dB"),
        (SCORES | {"lucky": [30.0, 33.0, 30.2]}, "tea beats w8"),
        ({"tea": SCORES["tea"], "w8": SCORES["w8"]}, "No row beats tea beyond the noise of 3"),
        ({"a": [30.0], "b": [31.0]}, "One seed can't tell a gain from noise"),
        ({"a": [30.0, 30.2]}, "a, the only row, scores 30.100 dB, against 28.000 dB for bicubic."),
    ],
)
def test_the_finding_claims_no_more_than_the_intervals(scores, finding):
    assert made_up(None, scores, ["Set5"])[0].finding.startswith(finding)


def test_the_finding_says_when_no_row_has_learnt_anything():
    ablation, *_ = made_up(None, {"a": [20.0, 20.0], "b": [21.0, 21.01]})
    assert ablation.finding.endswith("its latency; yet no row improves on bicubic.")


@pytest.mark.parametrize(("drop", "said"), [(0.0, "ties with w8"), (1.0, None), (-1.0, "beats w8")])
def test_a_note_says_when_the_control_does_not_lose(drop, said):
    scores = PAIR | {"none": np.array([30.02, 30.18, 30.1]) - drop}
    notes = [note for note in made_up(None, scores)[0].notes if "can't rank attention" in note]
    assert [said in note for note in notes] == [True] * bool(said)


def test_the_notes_give_the_correction_and_the_smallest_gain():
    ablation, *_ = made_up(None)
    notes, worst = " ".join(ablation.notes), ablation.results.detectable_gain[2:].max()
    assert "corrected for 2 comparisons" in notes and f"{worst:.3f} dB for {LONG}" in notes


def test_each_set_has_its_own_paired_interval():
    ablation, *_ = made_up(None, PAIR, ["Set5", "gain"])
    for name, factor in (("Set5", 1), ("gain", 1.1)):
        line = ablation.sets.set_index(["test_set", "attention"]).loc[name, "tea"]
        test = stats.ttest_rel(*(factor * np.array(SCORES[label]) for label in ("tea", "w8")))
        ends = line.psnr_gain + np.array([-1, 1]) * line.psnr_gain_margin
        assert ends == pytest.approx(test.confidence_interval())
    assert ablation.results.psnr_gain[2] == pytest.approx(0.21)


def test_the_forest_draws_each_interval_and_seed():
    ablation, *_ = made_up(None, PAIR, ["Set5"])
    gains = seed_gains(ablation.runs, "w8")
    (axes,) = plots.forest(ablation.results, gains, plots.palette(list(PAIR))).axes
    bar, seeds = axes.collections[:2]
    interval = stats.ttest_rel(SCORES["tea"], SCORES["w8"]).confidence_interval()
    assert bar.get_segments()[0][:, 0] == pytest.approx(interval)
    assert list(seeds.get_offsets()[:, 0]) == pytest.approx([0.2, 0.21, 0.19])


def test_the_loss_is_compared_over_the_same_steps_however_it_was_logged():
    losses = np.random.default_rng(0).random(1000)

    def log(label, seed, steps):
        spans = pairwise([0, *steps])
        run = {"attention": label, "seed": seed}
        return [
            run | {"step": end, "loss": losses[start:end].mean() + seed} for start, end in spans
        ]

    even, interrupted = range(5, 1001, 5), sorted([*range(5, 1001, 5), 7, 333])
    drawn = curves.loss(
        pd.DataFrame(log("a", 0, even) + log("a", 2, even) + log("b", 1, interrupted))
    )
    assert list(drawn.index) == list(range(10, 1001, 10))
    for label in "ab":
        assert list(drawn[label]) == pytest.approx(losses.reshape(100, 10).mean(axis=1) + 1)


def test_a_plot_takes_labels_as_text():
    labels = [r"$\frac$ <b>", "_first 窗口"]
    summary = pd.DataFrame({"attention": labels, "verdict": ["baseline", "better"]})
    summary = summary.assign(psnr_gain=0.1, psnr_gain_margin=0.05)
    figure = plots.forest(summary, {labels[1]: pd.Series([0.1])}, plots.palette(labels))
    assert {f"PSNR over {labels[0]} (dB)", labels[1]} <= set(
        svg_texts(plots.rendered(figure, "svg"))
    )


def test_the_page_is_whole_and_takes_names_as_text(written):
    page = (written / "results.html").read_text("utf-8")
    assert "<img src=x" not in page and "<script" not in page
    assert f"On {MARKUP}" in html.unescape(page)
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    drawn = [svg_texts(base64.b64decode(x)) for x in re.findall(r'svg\+xml;base64,([^"]*)', page)]
    assert len(drawn) == 3 + 2 + 4
    assert ["+0.210 ± " in " ".join(texts) for texts in drawn[:3]] == [True, False, False]


def test_each_plot_is_also_a_pdf_and_a_png(written):
    pdfs, pngs = (sorted((written / "figures").glob(f"*.{kind}")) for kind in ("pdf", "png"))
    assert [x.stem for x in pdfs] == [x.stem for x in pngs] and len(pdfs) == 3 + 2 + 4
    assert all(b"/Type3" not in x.read_bytes() and x.read_bytes()[:4] == b"%PDF" for x in pdfs)
    assert all(Image.open(x).width > 1200 for x in pngs)


@pytest.mark.parametrize("seed", range(5))
def test_the_front_holds_the_points_that_no_other_beats(seed):
    points = np.random.default_rng(seed).integers(6, size=(12, 2)).tolist()
    beaten = [p for p in points for q in points if q != p and q[0] <= p[0] and q[1] >= p[1]]
    front = {tuple(p) for p in points if p not in beaten}
    assert list(map(tuple, plots.pareto_front(np.array(points)))) == sorted(front)


def test_no_marker_hides_another_and_the_legend_is_inside():
    labels = [f"row {n}" for n in range(17)] + [LONG]
    rows = pd.DataFrame({"attention": labels, "macs": [1e9] * 17 + [2e9], "psnr_std": 0.01})
    rows["psnr"] = [30.0] * 17 + [31.0]
    figure = plots.trade_off(rows, "macs", "MACs", plots.palette(labels))
    figure.draw_without_rendering()
    (axes,), (legend,) = figure.axes, figure.legends
    badges = [text.get_bbox_patch().get_window_extent() for text in axes.texts]
    centres = [badge.get_points().mean(0) for badge in badges]
    assert len(badges) == 18 and pdist(centres).min() > max(badge.width for badge in badges)
    box = legend.get_window_extent()
    assert figure.bbox.count_contains(box.get_points()) == 2 and not box.overlaps(axes.bbox)


def test_csv_and_markdown_take_names_as_text(written):
    assert set(pd.read_csv(written / "sets.csv").test_set) == {"Set5", f"'{MARKUP}"}
    assert json.loads(pd.read_csv(written / "results.csv").block[1])["note"] == MARKUP
    tables = (written / "results.md").read_text("utf-8").split("\n\n")[:2]
    for table in tables:
        assert len({len(re.findall(r"(?<!\\)\|", line)) for line in table.splitlines()}) == 1
    assert r"\<img" in tables[0]


def test_latex_marks_the_best_and_the_second():
    scores = {"a": [30.0], "b": [30.2], "c": [30.2001], "d": [29.0]}
    lines = latex(made_up(None, scores, ["Set5"])[0]).splitlines()
    a, b, c, d = (line for line in lines if re.match("[a-d] & ", line))
    assert r"\underline{30.000}" in a and r"\textbf{30.200}" in b and r"\textbf{30.200}" in c
    assert "& 29.000 &" in d and "$-$1.000" in d
    assert d.endswith(r"& 3.0e+04 & 3.700 \\")  # the lowest SRGA, but diagnostics are not ranked


def test_latex_takes_names_as_text(written):
    assert escaped("a_b & 5% {$x$} #1 --|") == r"a\_b \& 5\% \{\$x\$\} \#1 -{}-\textbar{}"
    table = (written / "results.tex").read_text("ascii")
    assert escaped(MARKUP) in table and r"\frac" not in table


def test_latex_compiles(written, tmp_path):
    finder = shutil.which("kpsewhich")
    if not finder or subprocess.run([finder, "booktabs.sty"], capture_output=True).returncode:
        pytest.skip("needs pdflatex with booktabs")
    shutil.copy(written / "results.tex", tmp_path)
    paper = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    paper += r"\begin{document}\input{results}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_terminals_tables_fit_and_lose_no_column(capsys):
    ablation, *_ = made_up(None, sets=[f"a test set {n}" for n in range(12)])
    for table in terminal_tables(ablation):
        print_table(as_records(table))
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 100
    assert all(title in printed for title in ("MACs", "verdict", "PSNR a test set 11", "SRGA"))


def test_a_crop_is_where_the_original_has_detail():
    clean = np.full((150, 220, 1), 100, np.uint8)
    clean[80:140, 152:210:8] = 200
    clean[10:60:2, 10:60] = 255  # too fine to survive in the input
    assert most_detailed(clean, 4) == Square(18, 36, 18)
    assert most_detailed(clean[:20, :30], 1) == Square(0, 0, 20)


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB"), (6, "RGB")])
@pytest.mark.parametrize(
    ("dtype", "unit"), [(np.uint8, 1), (np.uint16, 257), (np.float32, 1 / 255)]
)
def test_a_crop_shows_the_same_pixels_at_any_depth(channels, mode, dtype, unit):
    pixels = np.random.default_rng(0).integers(256, size=(8, 10, channels))
    png = Square(1, 2, 3).cut((pixels * unit).astype(dtype), 2)
    shown = Image.open(io.BytesIO(base64.b64decode(png)))
    assert shown.mode == mode
    assert np.array_equal(shown, pixels[2:8, 4:10, :3].squeeze())


PROBE = """<iframe src="results.html" width="340" height="700"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, root = page.documentElement, images = [...page.images];
  document.querySelector("pre").textContent = JSON.stringify({
    overflow: root.scrollWidth - root.clientWidth,
    images: images.length,
    broken: images.filter(image => !image.naturalWidth).length,
    typed: page.querySelectorAll("#typed").length,
    crop: [...page.querySelectorAll("h3")].map(title => title.textContent),
    scaling: frames[0].getComputedStyle(images.at(-1)).imageRendering,
  });
};
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_fits_a_phone_in_a_real_browser(written, tmp_path):
    shutil.copy(written / "results.html", tmp_path)
    (tmp_path / "probe.html").write_text(PROBE)
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--allow-file-access-from-files"]
    flags += ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
    flags += ["--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    command = ["chromium", *flags, (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    assert json.loads(html.unescape(re.search("<pre>(.*)</pre>", dom)[1])) == {
        "overflow": 0,
        "images": 9 + 3,
        "broken": 0,
        "typed": 0,
        "crop": [MARKUP],
        "scaling": "pixelated",
    }
