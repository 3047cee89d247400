"""The cache of decoded pixels gives what memory gives, whatever happens to it."""

import multiprocessing
import os
import shutil
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from filelock import FileLock

from restorers.data import decoding
from restorers.data.cache import CachedImage, Entry
from restorers.data.decoding import Decoding
from restorers.training.config import TrainConfig
from restorers.training.data_module import read_data


@pytest.fixture
def large(tiny, tmp_path, monkeypatch):
    """`tiny`'s images, treated as too many for memory."""
    config, cache, decoded = TrainConfig(**tiny), tmp_path / "cache", []
    in_memory = read_data(config, 2, 3)
    monkeypatch.setenv("ATTNZOO_CACHE", str(cache))
    monkeypatch.setattr("restorers.data.pairs._MOST_PIXELS_IN_MEMORY", 0)
    monkeypatch.setattr("restorers.data.cache._SPARE_DISK", 0)
    monkeypatch.setattr("restorers.data.pairs._SPARE_MEMORY", 0)
    read_image = decoding.read_image
    monkeypatch.setattr(decoding, "read_image", lambda p: decoded.append(p.name) or read_image(p))

    def check(data):
        assert data.files == in_memory.files
        for step in range(6):
            assert all(map(torch.equal, data.batch(0, step), in_memory.batch(0, step)))
        ours, theirs = (each.test["test"][1].read() for each in (data, in_memory))
        assert np.array_equal(ours.degraded, theirs.degraded)

    return SimpleNamespace(
        read=lambda: read_data(config, 2, 3),
        check=check,
        cache=cache,
        decoded=decoded,
        entries=lambda: sorted(cache.glob("pixels/*/[!.]*")),
    )


@pytest.mark.parametrize(("channels", "depth"), [(1, "8 bits"), (3, "8 bits"), (3, "16 bits")])
def test_any_window_reads_as_the_array_does(large, tmp_path, write_image, channels, depth):
    random = np.random.default_rng(0)
    path = write_image(tmp_path / "a.png", random.integers(2**16, size=(37, 300, 3), dtype="u2"))
    how = Decoding(channels, depth)
    (cached,), (array,) = Entry.of(path, how).open().images, how(path).images
    assert isinstance(cached, CachedImage)
    assert np.array_equal(cached[:, :], array)
    for _ in range(100):
        window = tuple(slice(*sorted(random.choice(n + 1, 2, replace=False))) for n in (37, 300))
        assert np.array_equal(cached[window], array[window])


def test_each_file_is_decoded_once_ever_and_none_stays_open(large, tmp_path):
    before = set(tmp_path.glob("t*/*"))
    modules = [large.read(), large.read()]
    for data in modules:
        large.check(data)
    assert sorted(large.decoded) == [f"{n}.png" for n in range(5)]
    assert not [f for f in psutil.Process().open_files() if f.path.startswith(str(tmp_path))]
    assert set(tmp_path.glob("t*/*")) == before  # so the data may be read-only


def test_overlap_is_found_from_the_cache(large, tmp_path):
    shutil.copy(tmp_path / "test/3.png", tmp_path / "train/copy.png")
    for _ in range(2):
        with pytest.raises(ValueError, match=r"3\.png is in the training data too, as .*copy"):
            large.read()
    assert len(large.decoded) == 6


def test_an_edited_image_is_read_again_and_a_live_run_keeps_the_old_one(
    large, tmp_path, write_image, photo
):
    live, path = large.read(), tmp_path / "train/0.png"
    status = path.stat()
    write_image(path, photo(9))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert large.read().files[0] != live.files[0]
    large.check(live)
    shutil.rmtree(large.cache)
    with pytest.raises(ValueError, match=r"0\.png has changed"):
        large.check(live)


def test_a_cleared_or_damaged_cache_mends_itself(large):
    live = large.read()
    shutil.rmtree(large.cache)
    large.check(live)
    first, second, third, *_ = large.entries()
    first.write_bytes(first.read_bytes()[:-1])
    second.write_bytes(b"")
    third.rename(third.with_name(f".{third.name}.partial"))  # as a kill leaves it
    large.check(large.read())
    assert len(large.entries()) == 5
    assert not list(large.cache.rglob("*.partial"))


@pytest.mark.parametrize("fault", ["full", "no folder"])
def test_without_a_cache_memory_serves_while_it_lasts(large, monkeypatch, capsys, fault):
    if fault == "full":
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=100))
    else:
        large.cache.touch()
    large.check(large.read())
    assert "held in memory" in capsys.readouterr().err
    monkeypatch.setattr("restorers.data.pairs._SPARE_MEMORY", 2**60)
    with pytest.raises(ValueError, match="set ATTNZOO_CACHE to a folder with room"):
        large.read()


def test_a_lock_that_stays_is_named_and_not_waited_for(large, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("restorers.data.cache._LOCK_SECONDS", 0.01)
    entry = Entry.of(tmp_path / "train/0.png", Decoding(3, scale=2, shrunk=True))
    with FileLock(entry.file.with_name(".lock")):
        large.check(large.read())
    assert ".lock stays locked" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_that_start_together_decode_each_file_once(large, tmp_path):
    context = multiprocessing.get_context("fork")
    start, decoded = context.Barrier(3), context.SimpleQueue()

    def work():
        start.wait()
        for path in sorted(tmp_path.glob("train/*")):
            assert Entry.of(path, Decoding(3, original=False)).open().images[0][:, :].any()
        decoded.put(large.decoded)

    workers = [context.Process(target=work, daemon=True) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(60)
    assert [worker.exitcode for worker in workers] == [0, 0, 0]
    assert sorted(name for _ in workers for name in decoded.get()) == ["0.png", "1.png", "2.png"]
