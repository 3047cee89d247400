"""Which runs a study needs, and who trains them: tuning, the given seeds, then further seeds."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from restorers.ablation.config import TUNING_FOLDER, TUNING_SEED, AblationConfig
from restorers.ablation.intervals import resolves
from restorers.ablation.jobs import Failure, Job, JobRunner, Outcome
from restorers.ablation.measuring import Measured
from restorers.ablation.rows import Settings, described
from restorers.ablation.sizing import DIM, matched_sizes
from restorers.ablation.workers import Workers, worker_count
from restorers.terminal import note, progress_bars
from restorers.training.process_group import ProcessGroup
from restorers.training.run import Run


class Plan:
    """Each row's settings beyond its own, as `match` and `tune` decide them."""

    def __init__(self, study: AblationConfig, folder: Path) -> None:
        self.study, self.folder = study, folder
        self._sizes = matched_sizes(study)
        self.tuned: dict[str, Settings] = {}

    def settings(self, label: str) -> Settings:
        return self.study.settings(label) | self._sizes.get(label, {}) | self.tuned.get(label, {})

    def run(self, label: str, seed: int, trying: Settings | None = None) -> Run:
        out = self.folder / TUNING_FOLDER / described(trying) if trying else self.folder
        config = self.study.run(label, seed, self.settings(label) | (trying or {}))
        size = self._sizes.get(label)
        paired = self.study.run(label, seed).model if size and DIM not in size else None
        return Run(config, out, paired_with=paired)


class Scheduler:
    """Every process of the group makes the same calls."""

    def __init__(
        self, plan: Plan, runner: JobRunner, group: ProcessGroup, redo: Sequence[str]
    ) -> None:
        self.plan, self._runner, self._group, self._redo = plan, runner, group, redo
        self.study = plan.study
        self.failed: dict[str, str] = {}
        """Why, by label. One failed seed fails its row: the others' mean would flatter it."""
        self.trained: dict[Run, Measured] = {}
        self._workers: Workers | None = None

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    @property
    def labels(self) -> list[str]:
        return [label for label in self.study.rows if label not in self.failed]

    def tune(self, candidates: dict[Run, Settings]) -> None:
        outcomes = self._finish([Job(run, tunes=True) for run in candidates])
        for label in dict.fromkeys(run.label for run in candidates):
            tried = {run: outcome for run, outcome in outcomes.items() if run.label == label}
            scores = {run: x.psnr for run, x in tried.items() if isinstance(x, Measured)}
            if scores:
                self.plan.tuned[label] = candidates[max(scores, key=scores.__getitem__)]
            else:
                self.failed[label] = next(
                    x.reason for x in tried.values() if isinstance(x, Failure)
                )

    def train(self, runs: Sequence[Run]) -> None:
        outcomes = self._finish([Job(run) for run in runs])
        self.trained |= {run: x for run, x in outcomes.items() if isinstance(x, Measured)}
        self.trained = {run: x for run, x in self.trained.items() if run.label not in self.failed}

    def resolve(self) -> None:
        """Adds seeds until the study's `resolve` would show, or there are `max_seeds`."""
        while self._needs_a_seed():
            taken = {*self.study.seeds, TUNING_SEED}
            seed = min(set(range(len(taken) + 1)) - taken)
            self.study = self.study.model_copy(update={"seeds": [*self.study.seeds, seed]})
            self.train([self.plan.run(label, seed) for label in self.labels])

    def _needs_a_seed(self) -> bool:
        study, baseline = self.study, self.study.baseline_label
        rivals = [label for label in self.labels if label != baseline]
        if not (study.resolve and rivals) or baseline in self.failed:
            return False
        scores = [
            [x.psnr for x in self.trained.values() if x.label == label]
            for label in (baseline, *rivals)
        ]
        wanted = np.array([not study.is_control(label) for label in rivals])
        done = resolves(np.array(scores), study.resolve, wanted)
        return not done and len(study.seeds) < study.max_seeds

    def _finish(self, jobs: Sequence[Job]) -> dict[Run, Outcome]:
        group, data = self._group, self._runner.data
        group.on_main(lambda: self._clear_the_way([job.run for job in jobs]))
        waiting = [job.run for job in jobs if not job.run.finished]
        alone = group.world_size == 1 and group.device.type == "cpu"
        if alone and not self._workers and (count := worker_count(self.study, waiting, data)) > 1:
            self._workers = Workers(self.study, count)
        bars = progress_bars()
        bars.disable |= not group.is_main  # they share a terminal
        progress = bars.add_task("runs", total=len(jobs))
        outcomes: dict[Run, Outcome] = {}

        def record(job: Job, outcome: Outcome) -> None:
            run = job.run
            name = f"{run.label}, tuning {run.folder.parent.parent.name}" if job.tunes else run
            if isinstance(outcome, Measured):
                note(f"{name}: {outcome.psnr:.3f} dB{' (trained earlier)' * (run not in waiting)}")
            else:
                note(f"{name} failed, and the others go on: {outcome.reason}")
                if not job.tunes:
                    self.failed.setdefault(run.label, outcome.reason)
            outcomes[run] = outcome

        def finish_here(job: Job) -> Outcome | None:
            bars.update(progress, completed=len(outcomes) * group.world_size)
            if job.run not in outcomes and job.run.label not in self.failed:
                record(job, self._runner(job, bars))
            return outcomes.get(job.run)

        with bars:
            if self._workers and len(waiting) > 1:
                for job, outcome in self._workers.finish(self._unfinished(jobs), bars):
                    record(job, outcome)
                    bars.advance(progress)
            results = group.map(finish_here, jobs)
        self.failed = {k: v for each in group.all_gather(self.failed) for k, v in each.items()}
        return {job.run: x for job, x in zip(jobs, results, strict=True) if x is not None}

    def _clear_the_way(self, runs: Sequence[Run]) -> None:
        for run in runs:
            if run.label not in self._redo:
                run.check(self._runner.data.files)
        for run in runs:
            if run.label in self._redo:
                run.retire()

    def _unfinished(self, jobs: Sequence[Job]) -> Iterator[Job]:
        return (job for job in jobs if not (job.run.finished or job.run.label in self.failed))
