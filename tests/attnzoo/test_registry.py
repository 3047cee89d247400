import pytest
import torch
from torch import nn

import attnzoo

pytestmark = pytest.mark.usefixtures("own_registry")

ALIASES = {
    "global": ["sa"],
    "window": ["wa", "swin"],
    "sliding": ["skvsa", "natten"],
    "adaptive": ["askvsa"],
    "downsampled": ["dsa"],
    "tea": [],
    "channel": ["mdta"],
}


class Plain(nn.Module):
    """Mixes channels.

    And says more here.
    """

    def __init__(self, dim, gain=1.0):
        super().__init__()
        self.linear = nn.Linear(dim, dim)

    def forward(self, x):
        return self.linear(x)


@pytest.mark.parametrize(("name", "aliases"), ALIASES.items())
def test_a_block_answers_to_its_aliases_in_any_case(name, aliases):
    entry = attnzoo.info(name)
    assert name in attnzoo.names() and not set(aliases) & set(attnzoo.names())
    assert entry.summary and entry.paper and entry.complexity
    for alias in (name, *aliases):
        assert type(attnzoo.build(alias.upper(), dim=8)) is entry.cls


def test_the_promised_defaults():
    sliding = {"num_heads": None, "window_size": 15, "dilation": 1, "rel_pos_bias": True}
    sliding |= {"qkv_bias": True, "qk_norm": False, "proj_drop": 0.0}
    more = {"offset_kernel": 3, "grid": 4, "pool": "avg", "adaptive": True}
    assert attnzoo.info("sliding").options == sliding
    assert attnzoo.info("tea").options == sliding | more
    window = attnzoo.build("window", dim=8)
    assert (window.window_size, window.shift, window.multiple) == (8, 0, 8)
    heads = {dim: attnzoo.build("global", dim=dim).num_heads for dim in (1, 7, 60, 180, 192)}
    assert heads == {1: 1, 7: 1, 60: 2, 180: 6, 192: 6}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("slidng", {}, "did you mean 'sliding'"),
        ("sliding", {"windowsize": 7}, "did you mean 'window_size'"),
        ("sliding", {"window_size": 8}, "odd size"),
        ("sliding", {"dilation": 0}, "dilation must be a whole number above 0"),
        ("window", {"shift": 8}, "shift must be from 0 to 7"),
        ("global", {"num_heads": 5}, r"dim \(12\) must be a multiple of num_heads \(5\)"),
        ("global", {"position": "sinusiod"}, "did you mean 'sinusoid'"),
        ("tea", {"pool": "average"}, "unknown pool"),
        ("adaptive", {"offset_kernel": 2}, "must be odd"),
        ("tea", {"adaptive": "flase"}, "adaptive must be true or false"),
        ("window", {"qk_norm": "flase"}, "qk_norm must be true or false"),
        ("channel", {"proj_drop": 10}, "proj_drop must be a number from 0 to below 1, not 10"),
        ("sliding", {"window_size": (3, 5)}, "window_size must be a whole number above 0"),
        ("overlapping", {"halo": -1}, "halo must be a whole number from 0 on, not -1"),
        ("rectangle", {"window_size": (4, 8, 2)}, r"one number or \(rows, columns\)"),
        ("permuted", {"window_size": 7}, "window_size must be even, not 7"),
        ("topk", {"top_k": 0}, "top_k must be a whole number above 0"),
        ("anchored", {"anchor_stride": 3}, r"must be a multiple of anchor_stride \(3\)"),
        ("grid", {"dilation": 0}, "dilation must be a whole number above 0"),
        ("category", {"category_size": 0.5}, "category_size must be a whole number"),
        ("category", {"category_size": 10**6}, "category_size must be at most 16,384"),
        ("rectangle", {"layer_index": 1.5}, "layer_index must be a whole number"),
        ("conv", {"kernel_size": 4}, "kernel_size must be odd"),
        ("window", {"rel_pos_bias": "none"}, "rel_pos_bias must be true or false"),
    ],
)
def test_a_mistake_is_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        attnzoo.build(name, dim=12, **options)


def test_a_plain_module_registers_and_is_counted_by_tracing():
    attnzoo.register("Mine", aliases=["my"], symmetries={"flip"})(Plain)
    entry, block = attnzoo.info("MY"), attnzoo.build("mine", dim=6, gain=2.0)
    assert (entry.name, entry.summary, entry.options) == ("mine", "Mixes channels.", {"gain": 1.0})
    assert attnzoo.spec(block) == {"name": "mine", "gain": 2.0}
    assert attnzoo.macs(block, torch.zeros(1, 4, 5, 6)) == 4 * 5 * 6 * 6


def test_a_bad_registration_changes_nothing():
    before = attnzoo.names()
    with pytest.raises(ValueError, match="'swin' is taken"):
        attnzoo.register("mine", aliases=["swin"])(Plain)
    with pytest.raises(TypeError, match="`dim`"):
        attnzoo.register("mine")(nn.ReLU)
    with pytest.raises(TypeError, match="needs a name"):
        attnzoo.register(Plain)
    with pytest.raises(ValueError, match="did you mean 'translation'"):
        attnzoo.register("mine", symmetries=["translations"])
    assert attnzoo.names() == before


def test_a_block_may_take_the_name_of_a_later_one_of_ours():
    ours = attnzoo.build("topk", 8)
    assert attnzoo.info("attnzoo.topk").name == "topk"
    attnzoo.register("TopK", aliases=["hat"])(Plain)
    assert attnzoo.info("topk").cls is attnzoo.info("hat").cls is Plain
    assert attnzoo.info("oca").aliases == ("oca",) and attnzoo.info("oca").name == "overlapping"
    assert attnzoo.spec(ours)["name"] == attnzoo.info("knn").name == "attnzoo.topk"
    assert type(attnzoo.build_at(attnzoo.spec(ours), 8)) is type(ours)
    for name in ("topk", "attnzoo.topk", "group"):
        with pytest.raises(ValueError, match="is taken"):
            attnzoo.register(name)(attnzoo.QKVAttention)


def test_a_block_takes_from_its_place_only_what_it_names():
    attnzoo.register("mine")(Plain)
    place = {"layer_index": 1, "level": 0, "num_heads": 3}
    assert isinstance(attnzoo.build_at("mine", 12, **place), Plain)
    offered = attnzoo.build_at("window", 12, **place)
    explicit = attnzoo.build_at({"name": "window", "shift": 0, "num_heads": 2}, 12, **place)
    assert (offered.shift, offered.num_heads, explicit.shift, explicit.num_heads) == (4, 3, 0, 2)


@pytest.mark.parametrize("name", attnzoo.names())
def test_a_spec_builds_the_same_block(name):
    block, x = attnzoo.build_at(name, 24, layer_index=1, num_heads=3), torch.randn(1, 9, 10, 24)
    again = attnzoo.build_at(attnzoo.spec(block), 24)
    again.load_state_dict(block.state_dict())
    assert torch.equal(again(x), block(x))


def test_a_subclass_may_leave_out_dim_and_take_more_arguments():
    @attnzoo.register("mine")
    class Mine(attnzoo.Attention):
        def __init__(self, dim):
            super().__init__()
            self.linear = nn.Linear(dim, dim)

        def forward(self, x, gain=1):
            return gain * self.linear(x)

    block, x = attnzoo.build("mine", dim=6), torch.randn(1, 4, 5, 6)
    assert block.macs(4, 5) == 4 * 5 * 6 * 6
    assert torch.equal(block(x, 2), 2 * block(x))
    tokens, wanted = x.flatten(1, 2), 2 * block(x).flatten(1, 2)
    assert torch.equal(block(tokens, size=(4, 5), gain=2), wanted)
    assert torch.equal(block(tokens, (4, 5), 2), wanted)
    assert Mine(6)(x).shape == x.shape


def test_a_subclass_of_our_block_counts_what_it_adds():
    class Mine(attnzoo.info("sliding").cls):
        def forward(self, x):
            return self.proj(super().forward(x))

    assert Mine(6).macs(4, 5) == attnzoo.build("sliding", dim=6).macs(4, 5) + 4 * 5 * 6 * 6
