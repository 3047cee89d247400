"""The geometric self-ensemble (Timofte et al. 2016), which papers mark with a plus."""

from torch import Tensor, nn

from attnzoo.symmetry import Transform

_IMAGE_AXES = (2, 3)


class SelfEnsemble(nn.Module):
    """The mean of a model's results on the eight rotations and flips of its input, each undone."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, image: Tensor) -> Tensor:
        total = self.net(image)
        for flip in (False, True):
            for turns in range(0 if flip else 1, 4):
                # A flip and then any rotation is a reflection, which undoes itself.
                there, back = (
                    Transform(turns=n, flip=flip) for n in (turns, turns if flip else -turns)
                )
                total = total + back(self.net(there(image, _IMAGE_AXES)), _IMAGE_AXES)
        return total / 8
