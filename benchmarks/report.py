"""Keeps benchmark results, and rewrites the tables and plots of docs/benchmarks.md."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from . import results, tables
from .targets import PASSES, SECTIONS, TARGETS

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
START, END = "<!-- results: written by benchmarks.report -->", "<!-- end of results -->"


def plot(rows, path):
    """Our speed-up over the best peer, for each target that has one. False if none has."""
    bars = {}
    for target in TARGETS[rows.kind[0]]:
        contest = tables.Contest(rows, target.section, target.work, target.pass_)
        if (ratio := contest.best.ms / contest.ours.ms) > 0:
            label = f"{target.title}, {PASSES[target.pass_]}"
            bars[label] = ratio, f"{ratio:.2f}× {contest.best.contender}"
    if not bars:
        return False
    figure = Figure(figsize=(9, 1 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    ratios, labels = zip(*bars.values(), strict=True)
    axes.bar_label(axes.barh(list(bars), ratios), labels, padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=rows.device[0], xlabel="times as fast as the best peer")
    axes.set_xlim(0, 1.45 * max(*ratios, 1))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100, metadata={"Software": None})
    return True


def device_section(rows, folder):
    device, dtype = rows.device[0], "float32" if rows.kind[0] == "cpu" else "bfloat16"
    versions = ", ".join(rows.torch.dropna().unique())
    unmeasured = " **None of our figures has been measured here.**" * bool(rows.separate.all())
    parts = [
        f"## {device}",
        f"In {dtype}, with torch {versions}.{unmeasured}",
        tables.targets(rows, figures=bool(unmeasured)),
    ]
    picture = f"pictures/speed-{results.slug(device)}.png"
    if plot(rows, folder / picture):
        parts.append(f"![Speed-up over the best peer for each target]({picture})")
    details = {title: tables.section_table(rows, name) for name, title in SECTIONS.items()}
    details |= {"At ten times the pixels": tables.scaling(rows), "Not run": tables.not_run(rows)}
    return parts + [f"### {title}\n\n{table}" for title, table in details.items() if table]


def report(files, page=PAGE, folder=results.FOLDER):
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    _, found, after = rest.partition(END)
    if not found:
        raise ValueError(f"{page} needs the lines {START} and {END}")
    for rows in [results.read_run(path) for path in files]:
        results.merge(rows, folder)
    parts = [part for rows in results.kept(folder) for part in device_section(rows, page.parent)]
    page.write_text(before + "\n\n".join([START, *parts, END]) + after, encoding="utf-8")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="*", metavar="FILE", help="saved by --benchmark-json")
    try:
        report(parser.parse_args().files)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
