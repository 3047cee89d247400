"""Files that torch's weights-only loader refuses, against what was put into them."""

import argparse
import collections
import copyreg
import pickle
import random
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

from restorers.models.pickles import read_without_objects
from restorers.models.weight_files import read_weights

FORMATS = [
    {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    for protocol in (2, 4, 5)
    for zipped in (True, False)
]


def assert_same(found, wanted):
    torch.testing.assert_close(dict(found), dict(wanted), atol=0, rtol=0)


@pytest.mark.parametrize("options", FORMATS)
def test_every_kind_of_tensor_is_read_beside_any_object(options, tmp_path):
    whole = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    types = (torch.float64, torch.half, torch.bfloat16, torch.long, torch.int32, torch.uint8)
    state = collections.OrderedDict(
        {str(dtype): (9 * whole.abs()).to(dtype) for dtype in (*types, torch.bool)},
        view=whole[1:, ::2].T,
        shared=whole,
        parameter=nn.Parameter(whole + 1),
        scalar=torch.tensor(2.0),
        empty=torch.ones(0, 3),
    )
    beside = {
        "psnr": np.float64(31.2),
        "losses": np.arange(3.0),
        "args": argparse.Namespace(out=tmp_path, sizes={1, 2}),
        "recent": collections.deque([1, 2]),
        "milestones": collections.Counter({np.int64(5): 1}),
        "random": random.Random(0),
    }
    torch.save({"params": state, **beside}, tmp_path / "m.pth", **options)
    assert_same(read_weights(tmp_path / "m.pth")[0][0], state)


@pytest.mark.parametrize("options", FORMATS)
def test_nothing_in_a_file_is_run_or_imported(options, tmp_path, monkeypatch):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "named_in_a_file.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    thing = __import__("named_in_a_file").Thing()
    state = {"weight": torch.ones(2)}
    torch.save({"params": state, "a": MakesAFile(), "b": thing}, tmp_path / "m.pth", **options)
    del sys.modules["named_in_a_file"]
    assert_same(read_weights(tmp_path / "m.pth")[0][0], state)
    assert not (tmp_path / "ran").exists() and "named_in_a_file" not in sys.modules


def test_a_function_that_the_process_knows_by_a_number_is_not_run(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    state, known_as = {"weight": torch.ones(2)}, (open.__module__, "open", 240)
    copyreg.add_extension(*known_as)
    try:
        assert pickle.loads(pickle.dumps(open)) is open  # which pickle now has in its cache
        torch.save({"params": state, "a": MakesAFile()}, tmp_path / "m.pth")
        assert_same(read_weights(tmp_path / "m.pth")[0][0], state)
    finally:
        copyreg.remove_extension(*known_as)
    assert not (tmp_path / "ran").exists()


class Announces(nn.Module):
    """TorchScript's loader calls `__setstate__`."""

    def forward(self, x):
        return x

    @torch.jit.export
    def __getstate__(self):
        return (self.training,)

    @torch.jit.export
    def __setstate__(self, state: tuple[bool]):
        print("it ran")
        self.training = state[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_and_a_whole_model_give_their_weights_and_run_nothing(tmp_path, capfd):
    layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Sequential(nn.BatchNorm2d(4))).eval()
    file = tmp_path / "m.pt"
    for options in FORMATS:
        torch.save(layers, file, **options)
        assert_same(read_weights(file)[0][0], layers.state_dict())
    torch.save({"model": layers, "epoch": 3}, file)
    assert_same(read_weights(file)[0][0], layers.state_dict())
    torch.jit.trace(layers, torch.ones(1, 3, 4, 4)).save(file)
    assert_same(read_weights(file)[0][0], layers.state_dict())
    torch.jit.script(layers.append(Announces())).save(file)
    assert_same(read_weights(file)[0][0], layers.state_dict())
    assert "it ran" not in capfd.readouterr().out
    torch.jit.load(file)
    assert "it ran" in capfd.readouterr().out


@pytest.mark.parametrize("options", FORMATS[2:4])
def test_damage_gives_weights_or_one_line(options, tmp_path):
    file, draws = tmp_path / "m.pth", random.Random(0)
    torch.save({"params": nn.Linear(2, 3).state_dict()}, file, **options)
    whole, refused = file.read_bytes(), 0
    for _ in range(200):
        damaged = bytearray(whole)
        damaged[draws.randrange(len(whole))] = draws.randrange(256)
        file.write_bytes(damaged)
        try:
            read_weights(file)
        except ValueError as error:
            assert "m.pth" in str(error) and "\n" not in str(error)
            refused += 1
    assert refused > 20
    file.write_bytes(whole[:-9])
    with pytest.raises(ValueError, match="cut short"):
        read_weights(file)


def test_a_tensor_larger_than_its_file_is_not_allocated(tmp_path):
    file = tmp_path / "m.pth"
    torch.save({"w": torch.ones(70_000)}, file, **FORMATS[3])
    claimed = (70_000).to_bytes(4, "little"), (2**31 - 1).to_bytes(4, "little")
    file.write_bytes(file.read_bytes().replace(*claimed))
    with pytest.raises(EOFError, match="larger than the file"):
        read_without_objects(file)


def test_a_bytearray_larger_than_its_file_is_not_filled(tmp_path):
    file = tmp_path / "m.pth"
    torch.save({"b": bytearray(77)}, file, **FORMATS[5])
    claimed = (77).to_bytes(8, "little"), (10**8).to_bytes(8, "little")
    file.write_bytes(file.read_bytes().replace(*claimed))
    tracemalloc.start()
    try:
        with pytest.raises(EOFError):
            read_without_objects(file)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_a_file_cannot_enlarge_a_tensor_after_it_is_made(tmp_path):
    class Enlarged:
        def __reduce__(self):
            return *torch.ones(2).__reduce_ex__(2), (torch.ones(2), 0, (10**6,), (1,))

    torch.save({"w": Enlarged()}, tmp_path / "m.pth")
    assert_same(read_without_objects(tmp_path / "m.pth"), {"w": torch.ones(2)})
