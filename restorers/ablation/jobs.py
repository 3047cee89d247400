"""One run's training and measurement, in whichever process takes it."""

from dataclasses import dataclass

from rich.progress import Progress

from attnzoo.devices import is_out_of_memory
from restorers.ablation.config import AblationConfig
from restorers.ablation.measuring import Evaluator, Measured
from restorers.training.data_module import DataModule
from restorers.training.loop import fit
from restorers.training.process_group import ProcessGroup
from restorers.training.run import Run
from restorers.user_blocks import failure_in_user_code


@dataclass(frozen=True)
class Job:
    run: Run
    tunes: bool = False
    """If so, it is scored on the validation images, and never sees the test images."""


@dataclass(frozen=True)
class Failure:
    reason: str


Outcome = Measured | Failure


class JobRunner:
    def __init__(self, study: AblationConfig, data: DataModule, group: ProcessGroup) -> None:
        self.study, self.data, self.device = study, data, group.device
        self.test = Evaluator(data, data.test, group)
        self.validation = Evaluator(data, data.validation if study.tune else {}, group)
        if self.validation.images & self.test.images:
            raise ValueError("`tune` would choose on test images: `val_data` has some of them")

    def __call__(self, job: Job, bars: Progress) -> Outcome:
        run = job.run
        first = run.config.seed == self.study.seeds[0]
        try:
            fit(run, self.data, ProcessGroup(self.device), bars)  # this process alone
            evaluator = self.validation if job.tunes else self.test
            return evaluator.trained(run, first, self.study.diagnostics if first else ())
        except Exception as error:  # the other rows are still worth their night
            in_block = failure_in_user_code(error)
            if isinstance(error, OSError) and not in_block:  # a full disk would fail them all
                raise
            plain = isinstance(error, ValueError | FloatingPointError)
            cause = in_block or (str(error) if plain else f"{type(error).__name__}: {error}")
            return Failure("out of memory" if is_out_of_memory(error) else " ".join(cause.split()))
