"""The training loop: when to step, log, validate, save and stop, in one process or several."""

import math
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from rich.progress import Progress

from restorers.data.patches import Batch, prefetch
from restorers.evaluation.scoring import score
from restorers.files import exclusive
from restorers.models.checkpoint import LATEST
from restorers.terminal import note, report_progress
from restorers.training import generators, tensorboard
from restorers.training.data_module import DataModule
from restorers.training.process_group import ProcessGroup
from restorers.training.run import Run
from restorers.training.schedule import ema_decay, learning_rate
from restorers.training.signals import deferred_signals
from restorers.training.step import TrainingStep
from restorers.training.store import Store, last_checkpoint, tidy


def fit(run: Run, data: DataModule, group: ProcessGroup, bars: Progress) -> None:
    """Bring a run to its last step, from wherever it stands.

    Args:
        run, data: The run, and its images.
        group: The processes that share each batch, and this one's device.
        bars: Where progress is shown.
    """
    with ExitStack() as held:

        def take_folder() -> bool:
            if run.orphaned:
                run.retire()
            held.enter_context(exclusive(run.folder))
            run.check(data.files)
            if run.finished:
                tidy(run)
            return not run.finished

        if group.on_main(take_folder):
            with generators.forked(group.device):
                loop = _Loop(run, data.for_run(run.config), group)
                held.callback(loop.step.release)
                held.callback(loop.store.close)
                loop.finish(bars)


class _Loop:
    def __init__(self, run: Run, data: DataModule, group: ProcessGroup) -> None:
        self.run, self.data, self.group = run, data, group
        self.config, self.device = config, device = run.config, group.device
        self.position, saved = group.on_main(partial(last_checkpoint, run, device))
        self.ema_net = run.build().to(device)
        self.ema_net.trained_for = config.trained_for()
        self.step = TrainingStep(
            run.build().to(device),
            loss=config.loss,
            betas=config.betas,
            weight_decay=config.weight_decay,
            clip_norm=config.clip_norm,
            precision=self.position.precision,
            accumulate=config.accumulate,
            recompute=config.recompute,
            processes=group.world_size,
            cuda_graphs=config.cuda_graphs,
        )
        if saved:
            self.step.load_state_dict(saved)
            note(f"{run}: resuming from step {self.position.step}")
        generators.restore(saved, device, group.rank, config.seed, self.position.step)
        self.store = Store(run, self.position)
        group.on_main(partial(self.store.open, data.files))
        self.loss_sum, self.summed_steps = torch.zeros((), device=device), 0
        self.saved_step, self.saved_at = self.position.step, time.monotonic()
        self.started = self.saved_at - self.position.seconds

    def finish(self, bars: Progress) -> None:
        config, position = self.config, self.position
        task = bars.add_task(str(self.run), total=config.steps, completed=position.step)
        steps = range(position.step, config.steps)
        with deferred_signals() as signals:
            if position.unreported_loss is not None:
                self._say(self._log(position.unreported_loss))
            for step, batch in zip(steps, prefetch(self._batch, steps, self.device), strict=True):
                self._train(step, batch)
                overdue = time.monotonic() - self.saved_at > 60 * config.checkpoint_minutes
                # Whatever one process has heard, all act on it at the same step.
                stop, due = self.group.all_max(signals[0] if signals else 0, int(overdue))
                if line := self._after_step(bool(stop), bool(due)):
                    bars.update(task, description=f"{self.run}, loss {line['loss']:.4f}")
                bars.advance(task)
                if stop:
                    signals.append(stop)
                    note(
                        f"{self.run}: saved at step {step + 1}; the same command goes on from there"
                    )
                    break
            else:
                self.group.on_main(lambda: self.store.save_final(self._ema_model()))
        bars.remove_task(task)

    def _batch(self, step: int) -> Batch:
        samples = self.group.share(self.data.stage(step).batch_size)
        return self.data.batch(self.config.seed, step, samples)

    def _train(self, step: int, batch: Batch) -> None:
        config, share = self.config, len(batch[0]) / self.data.stage(step).batch_size
        loss = self.step(*batch, learning_rate(config, step), ema_decay(config, step), share)
        self.loss_sum += loss
        self.summed_steps += 1
        self.position.step = step + 1

    def _due(self, every: int) -> bool:
        return self.position.step % every == 0 or self.position.step == self.config.steps

    @property
    def _validates(self) -> bool:
        return bool(self.config.val_data) and self._due(self.config.val_every)

    def _after_step(self, stop: bool, overdue: bool) -> dict[str, Any]:
        """Log and save what is due. Returns the log's new line, if there is one."""
        config, step = self.config, self.position.step
        new_stage = any(stage.start == step for stage in config.stages)  # it may not fit in memory
        planned = (new_stage or self._due(config.checkpoint_every)) and step < config.steps
        saves = stop or overdue or planned
        if not (saves or self._due(config.log_every) or self._due(config.val_every)):
            return {}
        loss = self._mean_loss()
        self.position.seconds = time.monotonic() - self.started
        if self._validates:
            # Validation may fail, or outlast the grace after a signal, so saving comes first.
            self.position.unreported_loss = loss
            self._save_checkpoint()
            if stop:
                return {}
        line = self._log(loss)
        if saves and not self._validates:
            self._save_checkpoint()
        self._say(line)  # last, since the signal may have closed the terminal
        return line

    def _mean_loss(self) -> float:
        loss = sum(self.group.all_gather(self.loss_sum.item())) / self.summed_steps
        self.loss_sum, self.summed_steps = torch.zeros_like(self.loss_sum), 0
        # The last update can spoil the weights after a loss that was still finite.
        norm = torch.nn.utils.get_total_norm([p.detach() for p in self.step.net.parameters()])
        if not (math.isfinite(loss) and norm.isfinite()):
            kept = (
                f"; the checkpoint of step {self.saved_step} is intact" if self.saved_step else ""
            )
            raise FloatingPointError(
                f"{self.run}: the loss or the weights became NaN or infinite by step "
                f"{self.position.step}{kept}. Try a lower `lr`, or `clip_norm`"
            )
        return loss

    def _ema_model(self) -> Any:
        self.ema_net.load_state_dict(self.step.ema_weights())
        return self.ema_net

    def _save_checkpoint(self) -> None:
        by_rank = self.group.all_gather(generators.states(self.device, self.group.rank))
        tensors = self.step.state_dict() | {n: x for each in by_rank for n, x in each.items()}
        self.group.on_main(lambda: self.store.save(self._ema_model(), LATEST, tensors))
        self.saved_step, self.saved_at = self.position.step, time.monotonic()

    def _log(self, loss: float) -> dict[str, Any]:
        step, seconds = self.position.step, round(self.position.seconds, 3)
        lr = learning_rate(self.config, step - 1)
        line = {"step": step, "loss": loss, "lr": lr, "seconds": seconds, "mode": self.step.mode}
        line["processes"] = self.group.world_size
        self.position.unreported_loss = None
        with generators.forked(self.device):  # watching a run must not change it
            line |= self._validate() if self._validates else {}
            self.group.on_main(lambda: self.store.log(line, self._picture()))
        return line

    def _validate(self) -> dict[str, float]:
        self.step.release()  # or whole images would not fit beside it, and be tiled
        net, group, sets = self._ema_model(), self.group, self.data.validation
        if group.world_size > 1:  # running statistics differ, and the main process's are saved
            buffers = group.on_main(lambda: {name: x.cpu() for name, x in net.named_buffers()})
            net.load_state_dict(buffers, strict=False)
        scores = score(net, sets, self.device, spread=group.map)
        group.on_main(lambda: self.store.save_if_best(net, ", ".join(sets), scores.psnr))
        return {"val_psnr": scores.psnr, "val_ssim": scores.ssim}

    def _picture(self) -> Any:
        if not (self.config.tensorboard and self._due(self.config.val_every)):
            return None
        batch = self.data.batch(self.config.seed, 0, slice(tensorboard.SAMPLES))
        return tensorboard.comparison(
            self._ema_model(), *(images.to(self.device) for images in batch)
        )

    def _say(self, line: dict[str, Any]) -> None:
        where = f"{self.run}: step {line['step']}/{self.config.steps}"
        message = f"{where}, {line['seconds']:.0f} s, loss {line['loss']:.4f}"
        if "val_psnr" in line:
            note(f"{message}, validation {line['val_psnr']:.3f} dB")
        elif line["step"] % self.config.log_every == 0:
            report_progress(message)
