"""Partial benchmark runs merge, and the page judges each target by the right figure."""

import json

import pytest

from benchmarks import report

H100 = {"name": "NVIDIA H100 80GB HBM3", "kind": "cuda", "torch": "2.11.0"}
CPU = {"name": "Some CPU", "kind": "cpu", "torch": "2.11.0"}


@pytest.fixture
def write(tmp_path):
    """Reports one more run of forward passes, and returns the page."""
    page = tmp_path / "benchmarks.md"
    page.write_text(f"Before\n{report.START}\nstale\n{report.END}\nAfter\n")

    def add(device, hour, times, not_run=()):
        def case(section, work, contender):
            return {"section": section, "work": work, "pass_": "forward", "contender": contender}

        run = {
            "device": device,
            "datetime": f"2030-01-01T{hour:02}:00:00",
            "benchmarks": [
                {"extra_info": case(*key) | {"peak_mb": 14}, "stats": {"median": ms / 1e3}}
                for key, ms in times.items()
            ],
            "not_run": [case(*key) | {"note": note} for key, note in not_run],
        }
        (tmp_path / "run.json").write_text(json.dumps(run))
        report.report([tmp_path / "run.json"], page, tmp_path / "results")
        return page.read_text(encoding="utf-8")

    return add


def line(page, start):
    return next(x for x in page.splitlines() if x.startswith(f"| {start} |"))


def test_the_later_run_wins_in_whichever_order_they_come(write):
    ours, flex, floor = (("operators", "sliding15", who) for who in ("ours", "Flex", "floor"))
    write(H100, 2, {ours: 0.08})
    page = write(H100, 1, {ours: 0.5, flex: 0.3, floor: 0.02})
    assert page.startswith("Before\n") and page.endswith("After\n") and "stale" not in page
    assert line(page, "Sliding 15 | forward").endswith("| ms | ≤ 0.088: met | ≤ 0.068: missed |")
    figures = "| 0.0800 | NATTEN 0.21.7 0.205 ‡ | 2.56× | 4.00× | 14.0 / 71.0 |"
    assert figures in line(page, "sliding15") and page.count("0.0800") == 1
    assert "Flex 0.300 †" in line(page, "sliding15")
    assert "not measured" in line(page, "Sliding 15 | with backward")


def test_ratios_are_judged_against_what_the_target_names(write):
    times = {
        ("operators", "sliding15", "ours"): 10,
        ("operators", "sliding15", "SDPA"): 40,
        ("operators", "sliding15", "NATTEN"): 1000,
        ("operators", "sliding15 192", "ours"): 95,
    }
    page = write(CPU, 1, times, [(("operators", "sliding15", "xformers"), "a | b <i>")])
    assert "SDPA 40.0 | 4.00×" in line(page, "sliding15")
    assert line(page, "Sliding 15, 64×64").endswith("≥ 70×: met | ≥ 150×: missed |")
    assert line(page, "Sliding 15, 192×192").endswith("≤ 10×: met | ≤ 9×: missed |")
    assert line(page, "xformers") == r"| xformers | a \| b \<i> | sliding15 |"
    assert "‡" not in page.partition("## H100")[0]


def test_a_gpus_targets_are_listed_until_it_is_measured(write):
    ours = {("operators", "sliding15", "ours"): 0.08}
    page = write(CPU, 1, ours)
    assert "None of our figures" in page.partition("## H100")[2]
    assert line(page, "Sliding 15 | forward").split(" | ")[2:4] == ["–", "NATTEN 0.21.7 0.205 ‡"]
    assert "None of our figures" not in write(H100, 1, ours)


def test_the_plot_is_where_the_page_looks_for_it(write, tmp_path):
    times = {("operators", "sliding15", "ours"): 10, ("operators", "sliding15", "SDPA"): 40}
    assert "](pictures/speed-some-cpu.png)" in write(CPU, 1, times)
    assert (tmp_path / "pictures" / "speed-some-cpu.png").is_file()


def test_another_file_is_refused(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(ValueError, match="no result of pytest benchmarks/"):
        report.report([tmp_path / "other.json"], folder=tmp_path)
