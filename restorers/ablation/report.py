"""Writes an ablation's files."""

import pandas as pd

from restorers.ablation import figures
from restorers.ablation.crops import Comparisons
from restorers.ablation.latex import latex
from restorers.ablation.page import page
from restorers.ablation.results import Ablation
from restorers.ablation.tables import markdown
from restorers.files import write_atomically
from restorers.spreadsheets import write_csv


def write_report(ablation: Ablation, logs: pd.DataFrame, comparisons: Comparisons) -> None:
    folder = ablation.folder
    write_csv(folder / "results.csv", ablation.results)
    write_csv(folder / "runs.csv", ablation.runs)
    write_csv(folder / "sets.csv", ablation.sets)
    write_atomically(folder / "results.md", markdown(ablation))
    write_atomically(folder / "results.tex", latex(ablation))
    drawn = figures.draw(ablation, logs)
    write_atomically(folder / "results.html", page(ablation, drawn, comparisons))
    figures.save(drawn, folder / "figures")
