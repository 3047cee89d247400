import copy
import json
import sys
from types import ModuleType

import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.utils import parametrizations, prune

import attnzoo
import restorers
from attnzoo import registry
from restorers.models.checkpoint import read_checkpoint, read_header, trained_for
from restorers.models.opening import kind_of
from restorers.shipped import MODELS
from restorers.user_blocks import load_block, source_digests


def small(**options):
    return restorers.build("swinir-light", scale=3, dim=8, depths=(2,), num_heads=2, **options)


def rewrite_header(path, change):
    header, tensors = read_checkpoint(path)
    change(header)
    path.write_bytes(safetensors.torch.save(tensors, {"attnzoo": json.dumps(header)}))


def test_a_model_comes_back_with_the_blocks_it_has_now(tmp_path):
    net = small()
    net.layers()[1].attn = attnzoo.build("tea", dim=8, window_size=3, grid=2)
    for weight in net.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    image = torch.rand(1, 3, 9, 11)
    restorers.save(net.to(memory_format=torch.channels_last), tmp_path / "new" / "m.safetensors")
    random_state = torch.get_rng_state()
    loaded = restorers.load(tmp_path / "new" / "m.safetensors")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert loaded.config["attention"] == net.config["attention"]
    torch.testing.assert_close(loaded(image), net(image))


def test_a_file_that_is_not_ours_is_refused(tmp_path):
    path = tmp_path / "m.safetensors"
    restorers.save(small(), path)
    whole = path.read_bytes()
    rewrite_header(path, lambda header: header.update(format=3))
    with pytest.raises(ValueError, match="has format 3"):
        restorers.load(path)
    for cut in (0, 100, len(whole) - 1):
        path.write_bytes(whole[:cut])
        with pytest.raises(ValueError, match="cut short"):
            restorers.load(path)
    torch.save(small().state_dict(), path)
    with pytest.raises(ValueError, match=r"not written by restorers\.save"):
        restorers.load(path)
    safetensors.torch.save_file({"a": torch.ones(1)}, path)
    with pytest.raises(ValueError, match=r"not written by restorers\.save"):
        restorers.load(path)


def test_loading_never_imports_a_path_that_the_file_names(tmp_path, block_file, monkeypatch):
    path = tmp_path / "m.safetensors"
    net = small(attention=load_block(f"{block_file}:RowAttention"))
    restorers.save(net, path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "named.py").write_text("open('imported', 'w').close()")

    def name_the_file(header):
        for layer in header["model"]["attention"]:
            layer["name"] = "named.py:rowattention"

    rewrite_header(path, name_the_file)
    with pytest.raises(ValueError, match="supply it with --block"):
        restorers.load(path)
    assert not (tmp_path / "imported").exists()

    image = torch.rand(1, 3, 6, 6)
    loaded = restorers.load(path, blocks=f"{block_file}:RowAttention")
    torch.testing.assert_close(loaded(image), net(image))


def test_a_file_says_whose_block_a_name_means(tmp_path, monkeypatch):
    class Mine(attnzoo.QKVAttention):  # its weights have the names and shapes of our `linear`
        def attend(self, q, k, v):
            return v

    def check(name):
        assert type(restorers.load(tmp_path / name).blocks()[0]) is type(nets[name].blocks()[0])

    at_import, nets = dict(registry._blocks), {"ours": small(attention="linear")}
    restorers.save(nets["ours"], tmp_path / "ours")
    monkeypatch.setattr(registry, "_blocks", dict(at_import))
    attnzoo.register("linear")(Mine)
    for name, block in {"mine": "linear", "beside": "attnzoo.linear"}.items():
        nets[name] = small(attention=block)
        restorers.save(nets[name], tmp_path / name)
    for name in nets:
        check(name)
    monkeypatch.setattr(registry, "_blocks", at_import)
    check("beside")
    with pytest.raises(ValueError, match="uses your own block 'linear'"):
        restorers.load(tmp_path / "mine")


def test_weights_come_before_a_later_block_of_their_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in ("hat/run/seed-0/model.safetensors", "conv", "window/model.safetensors"):
        restorers.save(small(), path)
    (tmp_path / "grid").mkdir()
    assert {kind_of(name) for name in ("hat", "conv")} == {"model"}
    assert {kind_of(name) for name in ("attnzoo.hat", "window", "grid", "none")} == {"block"}


def test_edited_code_is_pointed_out(tmp_path, block_file, capsys):
    block, path = f"{block_file}:RowAttention", tmp_path / "m.safetensors"
    restorers.save(small(attention=load_block(block)), path)
    block_file.write_bytes(block_file.read_bytes().replace(b"\n", b"\r\n"))
    restorers.load(path, blocks=block)
    assert not capsys.readouterr().err
    block_file.write_text(block_file.read_text().replace("0.25", "0.75"))
    restorers.load(path, blocks=block)
    assert "has changed since" in capsys.readouterr().err


def test_a_folder_gives_its_one_run(tmp_path):
    with pytest.raises(ValueError, match="holds no checkpoint"):
        restorers.load(tmp_path)
    restorers.save(small(), tmp_path / "a/seed-0/checkpoint.safetensors")
    assert {restorers.load(tmp_path / part).scale for part in ("", "a", "a/seed-0")} == {3}
    restorers.save(small(), tmp_path / "b/seed-0/model.safetensors")
    with pytest.raises(ValueError, match="holds 2 runs"):
        restorers.load(tmp_path)


def test_a_compiled_model_is_saved_and_scored_as_itself(tmp_path, tiny):
    net = small()
    net.first.eval()
    restorers.save(torch.compile(net, backend="eager"), tmp_path / "m.safetensors")
    scores = restorers.evaluate(torch.compile(net, backend="eager"), tiny["test_data"])
    assert scores == restorers.evaluate(tmp_path / "m.safetensors", tiny["test_data"])
    assert net.training and not net.first.training


CELL = """
import attnzoo
GAIN = 2
def helper(x): return x + 3
class Base(attnzoo.Attention):
    def mix(self, x): return x * 4
@attnzoo.register("from-a-cell")
class Block(Base):
    def __init__(self, dim, size=5): super().__init__(dim)
    def forward(self, x): return self.mix(helper(x)) * GAIN - 6
"""


def test_every_edit_in_a_notebook_changes_the_digest(monkeypatch, own_registry):
    def digest(cell):
        monkeypatch.setitem(sys.modules, "notebook", ModuleType("notebook"))
        exec(cell, vars(sys.modules["notebook"]))
        return source_digests({"attention": [{"name": "from-a-cell"}]})

    assert digest(CELL) == digest("dim = mix = 1\n" + CELL)
    assert all(digest(CELL.replace(number, "9")) != digest(CELL) for number in "23456")


def test_a_class_that_the_file_only_imports_is_hashed_with_its_module(block_file):
    front = block_file.with_name("front.py")
    front.write_text("from rows import RowAttention")
    digests = []
    for ending in ("", "\nRowAttention.forward = lambda self, x: x"):
        block_file.write_text(block_file.read_text() + ending)
        name = load_block(f"{front}:RowAttention")
        digests.append(source_digests({"attention": [{"name": name}]}))
    assert digests[0] != digests[1]


def test_a_shipped_model_loads_by_name_in_float32(tiny, tmp_path, monkeypatch):
    net = small().half()
    net.trained_for = {"task": "super-resolution"}
    restorers.save(net, tmp_path / "weights.safetensors")
    monkeypatch.setitem(MODELS, "little-x3", tmp_path / "weights.safetensors")
    loaded = restorers.load("Little-x3")
    torch.testing.assert_close(loaded.state_dict(), net.float().state_dict(), atol=0, rtol=0)
    assert loaded.trained_for == net.trained_for
    tuned = restorers.train(tiny | {"model": {}}, tmp_path / "out", init="little-x3")
    assert tuned.net.scale == 3
    with pytest.raises(ValueError, match="did you mean 'little-x3'"):
        restorers.load("litle-x3")

    monkeypatch.chdir(tmp_path)  # a path of that name comes first
    restorers.save(restorers.build("swinir-light", scale=2, depths=(1,)), "little-x3")
    assert restorers.load("little-x3").scale == 2


def test_a_pruned_model_loads_with_the_same_result(tmp_path):
    net, image = small(), torch.rand(1, 3, 8, 8)
    for layer in (net.first, net.layers()[0].feed_forward.fc1, net.layers()[1].attn.qkv):
        prune.l1_unstructured(layer, "weight", 0.5)
    restorers.save(net, tmp_path / "m.safetensors")
    assert read_header(tmp_path / "m.safetensors")["format"] == 1
    loaded = restorers.load(tmp_path / "m.safetensors")
    assert (loaded.first.weight == 0).float().mean() == 0.5
    torch.testing.assert_close(loaded(image), net(image))


@pytest.mark.parametrize(
    "change",
    [
        lambda net: parametrizations.weight_norm(net.first),
        lambda net: setattr(net, "first", torch.nn.Conv2d(3, 8, 5, padding=2)),
        lambda net: setattr(net, "last_norm", torch.nn.Identity()),
        lambda net: net.register_buffer("gain", torch.ones(1)),
    ],
)
def test_a_model_that_would_not_load_is_not_saved(change, tmp_path):
    change(net := small())
    with pytest.raises(ValueError, match="would not load: the weights don't fit"):
        restorers.save(net, tmp_path / "m.safetensors")
    assert list(tmp_path.iterdir()) == []


def test_options_follow_a_models_name_unless_a_file_has_that_name(tmp_path):
    path = tmp_path / "m.safetensors"
    restorers.save(small(), path)
    net = restorers.load(f"{path}:mean=[0.1, 0.2,0.3],img_range=2", img_range=4)
    assert (net.config["mean"], net.img_range) == ([0.1, 0.2, 0.3], 4)
    assert restorers.load(f"{path}:mean=0.5").mean.tolist() == [0.5] * 3
    if sys.platform != "win32":
        assert restorers.load(path.rename(tmp_path / "m:lr=1")).img_range == 1


def _places(value, path=()):
    yield path
    items = value.items() if isinstance(value, dict) else ()
    for key, item in enumerate(value) if isinstance(value, list) else items:
        yield from _places(item, (*path, key))


SCALARS = st.one_of(
    st.sampled_from([None, True, 0, -1, 1, 3, 7998, 10**6, 2**70, "tea", "restormer", "spandrel"]),
    st.floats(),
    st.text(max_size=5),
)
KEYS = st.sampled_from(["name", "task", "dim", "window_size", "depths", "self"]) | st.text(
    max_size=3
)
VALUES = st.recursive(
    SCALARS, lambda x: st.lists(x, max_size=3) | st.dictionaries(KEYS, x, max_size=2), max_leaves=4
)


@pytest.fixture(params=["preset", "spandrel"])
def sound(request, tmp_path):
    net = small()
    if request.param == "spandrel":
        from spandrel.architectures.Compact import Compact

        torch.save(Compact(num_feat=4, num_conv=1).state_dict(), tmp_path / "compact.pth")
        net = restorers.load(tmp_path / "compact.pth")
    net.trained_for = {"task": "super-resolution", "test_sigma": []}
    restorers.save(net, tmp_path / "sound.safetensors")
    return read_checkpoint(tmp_path / "sound.safetensors")


@settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_any_header_gives_a_model_or_one_line(sound, tmp_path, data):
    root = {"header": copy.deepcopy(sound[0])}
    *path, last = data.draw(st.sampled_from(list(_places(root))[1:]))
    holder = root
    for key in path:
        holder = holder[key]
    edit = data.draw(st.sampled_from(["replace", "replace", "remove", "add", "cut"]))
    if edit == "remove":
        del holder[last]
    elif edit != "cut":
        key = data.draw(KEYS) if edit == "add" and isinstance(holder, dict) else last
        holder[key] = data.draw(VALUES)
    text = json.dumps(root.get("header"))
    text = text[: data.draw(st.integers(0, len(text)))] if edit == "cut" else text
    file = tmp_path / "edited.safetensors"
    file.unlink(missing_ok=True)
    file.write_bytes(safetensors.torch.save(sound[1], {"attnzoo": text}))
    try:
        net = restorers.load(file)
    except ValueError as error:
        assert file.name in str(error) and "\n" not in str(error) and len(str(error)) < 1000
    else:
        assert isinstance(net, torch.nn.Module)
        assert trained_for(file) == (net.trained_for or {})


def test_a_header_nested_without_end_is_refused(tmp_path):
    safetensors.torch.save_file({}, tmp_path / "m.safetensors", {"attnzoo": "[" * 10**6})
    with pytest.raises(ValueError, match=r"header of .* is damaged"):
        restorers.load(tmp_path / "m.safetensors")
