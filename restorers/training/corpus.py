"""A job's images, read and checked before the first step."""

from dataclasses import dataclass

from restorers.configs.schema import Job
from restorers.data.overlap import pixel_digest, refuse_overlap
from restorers.data.pairs import Pair, read_pairs
from restorers.data.patches import Batch, Patches
from restorers.data.sets import find_sets
from restorers.evaluation.protocol import Protocol
from restorers.terminal import note


@dataclass(frozen=True)
class Corpus:
    files: list[str]  # each training image's name and digest, in the order they are drawn from
    stages: dict[int, Patches]  # by first step
    validation: dict[str, list[Pair]]
    test: dict[str, list[Pair]]

    def batch(self, seed: int, step: int) -> Batch:
        return self.stages[max(start for start in self.stages if start <= step)].batch(seed, step)


def read_corpus(job: Job, scale: int, channels: int) -> Corpus:
    protocol = Protocol.super_resolution(scale)
    training_sets = find_sets(job.data, "train")
    validation, test = (
        {images.name: read_pairs([images], scale, channels) for images in find_sets(sources)}
        for sources in (job.val_data, job.test_data)
    )
    held_out = [pair for pairs in (*validation.values(), *test.values()) for pair in pairs]
    for pair in held_out:
        protocol.check(pair)

    sizes = (f"{images.name} ({len(images.files)} images)" for images in training_sets)
    note(f"Training data: {', '.join(sizes)}")
    training = read_pairs(training_sets, scale, channels)
    refuse_overlap(training, held_out)
    stages = {}
    for stage in job.all_stages:
        where = f"from step {stage.start} on, " if stage.start else ""
        try:
            patches = stages[stage.start] = Patches(training, stage.patch_size, stage.batch_size)
        except ValueError as error:
            raise ValueError(f"{where}{error}") from None
        if patches.skipped:
            note(
                f"Skipping {where}{len(patches.skipped)} of {len(training)} training images with "
                f"a side under {stage.patch_size * scale} pixels, such as {patches.skipped[0].name}"
            )
    files = [f"{pair.name}:{pixel_digest(pair)}" for pair in training]
    return Corpus(files, stages, validation, test)
