"""The kept results: one CSV for each device, with the newest figure for each case."""

import json
import re
from pathlib import Path

import pandas as pd

FOLDER = Path(__file__).parent / "results"
SEPARATE = Path(__file__).parent / "separate_runs.csv"
KEY = ["section", "work", "pass_", "contender"]
COLUMNS = [*KEY, "shape", "ms", "peak_mb", "macs", "backend", "mode", "note"]
COLUMNS += ["device", "kind", "torch", "run"]


def read_run(path):
    """The rows of one `--benchmark-json` file."""
    try:
        saved = json.loads(Path(path).read_text(encoding="utf-8"))
        device = saved["device"]
    except (json.JSONDecodeError, KeyError, TypeError):
        raise ValueError(f"{path} is no result of pytest benchmarks/ --benchmark-json") from None
    timed = [x["extra_info"] | {"ms": 1e3 * x["stats"]["median"]} for x in saved["benchmarks"]]
    rows = pd.DataFrame(timed + saved["not_run"]).reindex(columns=COLUMNS)
    run = saved["datetime"][:19]
    return rows.assign(device=device["name"], kind=device["kind"], torch=device["torch"], run=run)


def slug(device):
    return re.sub(r"[^a-z0-9]+", "-", device.lower()).strip("-")


def merge(rows, folder=FOLDER):
    """Adds the rows of one device to its file, where the later of two runs wins."""
    path = folder / f"{slug(rows.device.iloc[0])}.csv"
    rows = pd.concat([pd.read_csv(path), rows] if path.exists() else [rows])
    rows = rows.sort_values("run", kind="stable").drop_duplicates(KEY, keep="last")
    rows = rows.sort_values(KEY).astype({"ms": float, "peak_mb": float, "macs": "Int64"})
    folder.mkdir(exist_ok=True)
    rows.to_csv(path, index=False, float_format="%.5g")


def kept(folder=FOLDER):
    """Each device's rows, measured GPUs first, with the figures that were taken apart from them."""
    tables = [pd.read_csv(path).assign(separate=False) for path in sorted(folder.glob("*.csv"))]
    for name, more in pd.read_csv(SEPARATE, dtype={"torch": str}).groupby("device"):
        more = more.reindex(columns=COLUMNS).assign(separate=True).reset_index(drop=True)
        matches = [i for i, rows in enumerate(tables) if name in rows.device[0]]
        for i in matches:
            tables[i] = pd.concat([tables[i], more.assign(torch=None)], ignore_index=True)
        if not matches:  # its targets are listed all the same
            tables.append(more)
    return sorted(tables, key=lambda rows: (rows.separate.all(), rows.kind[0] == "cpu"))
