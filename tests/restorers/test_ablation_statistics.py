"""The intervals against scipy, and their rates of error and of discovery in simulated studies."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from restorers.ablation.intervals import POWER, gains_over_first, resolves
from restorers.ablation.statistics import compare

STUDIES = 5000
NOISES = {
    "equal": [1] * 13,
    "all sizes": np.geomspace(1, 10, 13),
    "one noisy row": [1] * 12 + [20],
    "three noisy rows": [1] * 10 + [20] * 3,
    "half are noisy": [1] * 7 + [3] * 6,
    "a noisy baseline": [4] + [1] * 12,
    "a quiet baseline": [0.1] + [1] * 12,
    "one row": [1, 1],
}


def without_effect(noise, seeds):
    """Scores by study, row and seed. A seed's luck is shared by its rows."""
    random = np.random.default_rng(seeds)
    luck = random.normal(30, 5, (STUDIES, 1, seeds))
    return luck + random.normal(size=(STUDIES, len(noise), seeds)) * np.array(noise)[:, None]


@pytest.mark.parametrize("seed", range(12))
def test_one_rows_verdict_is_a_paired_t_test(seed):
    random = np.random.default_rng(seed)
    baseline = random.normal(30, 1, 2 + seed % 4)
    row = baseline + random.normal(0.1 * (seed % 3 - 1), 0.02, len(baseline))
    test, result = (
        stats.ttest_rel(row, baseline),
        compare({"row": pd.Series(row - baseline)})["row"],
    )
    clear = "better" if test.statistic > 0 else "worse"
    assert result["verdict"] == (clear if test.pvalue < 0.05 else "within noise")
    high = result["psnr_gain"] + result["psnr_gain_margin"]
    assert high == pytest.approx(test.confidence_interval().high)


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
@pytest.mark.parametrize("noise", NOISES)
def test_rows_without_effect_are_seldom_called_better(noise, seeds):
    gains = gains_over_first(without_effect(NOISES[noise], seeds))
    assert (gains.mean > gains.margin).any(1).mean() <= 0.05


@pytest.mark.parametrize(("seeds", "times"), [(3, 4), (5, 1.7)])
def test_pooling_finds_more_than_each_rows_own_corrected_test(seeds, times):
    scores = without_effect(NOISES["equal"], seeds)
    scores[:, 1] += 5 * np.sqrt(2 / seeds)  # five standard errors
    gains = gains_over_first(scores)
    alone = stats.ttest_rel(scores[:, 1], scores[:, 0], axis=1).pvalue < 0.05 / 12
    assert (gains.mean > gains.margin)[:, 0].mean() > times * alone.mean()


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("noise", ["equal", "one row"])
def test_the_detectable_gain_is_found_as_often_as_is_said(noise, seeds):
    gains = gains_over_first(without_effect(NOISES[noise], seeds))
    found = gains.mean + gains.detectable.mean() > gains.margin
    assert POWER - 0.05 < found.mean() < 0.97


def test_a_wild_row_does_not_hide_a_clear_gain():
    gains = {"good": [0.50, 0.51, 0.49], "wild": [-9.0, 0.0, -3.0], "twin": [0.0, 0.0, 0.0]}
    found = compare({label: pd.Series(each) for label, each in gains.items()})
    assert [row["verdict"] for row in found.values()] == ["better", "within noise", "within noise"]


@pytest.mark.parametrize("wanted", [1.5, 2.5, 4])
@pytest.mark.parametrize("noise", ["equal", "half are noisy", "a noisy baseline", "one row"])
def test_adding_seeds_until_a_gain_would_show_keeps_false_verdicts_rare(noise, wanted):
    scores, gain = without_effect(NOISES[noise], 20), wanted * max(NOISES[noise])
    going, better, found = np.ones(STUDIES, bool), np.zeros(STUDIES, bool), []
    for seeds in range(2, 21):
        so_far = scores[going, :, :seeds]
        ends = resolves(so_far, gain) | (seeds == 20)
        gains, ending = gains_over_first(so_far[ends]), np.flatnonzero(going)[ends]
        better[ending], going[ending] = (gains.mean > gains.margin).any(1), False
        found += list((gains.mean + gain > gains.margin)[:, -1])
    assert better.mean() <= 0.05 and np.mean(found) >= POWER
