import multiprocessing
import os
import pickle
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fastvp.data import decoding, store
from tests.data import layouts
from tests.data.support import every, load

forks = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def stores(cache):
    return list(cache.glob("stores/*/*/frames"))


def test_a_source_is_decoded_once(tmp_path, monkeypatch):
    path = layouts.array_file(tmp_path)
    first = load(path)
    monkeypatch.delattr(store, "write_store")
    assert np.array_equal(every(load(path).test), every(first.test))
    assert len(load(path, (4, 6), split_seed=1).test) == 21


def test_a_changed_source_replaces_its_stores_but_open_clips_live_on(tmp_path, cache):
    path = layouts.array_file(tmp_path)
    old = load(path)
    load(path, size=(8, 8))
    times = path.stat()
    np.save(path, layouts.pan(100, seed=1))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    new = load(path)
    assert new.fingerprint != old.fingerprint
    assert len(stores(cache)) == 1
    assert np.array_equal(every(new.train)[0], layouts.pan(5, seed=1))
    assert np.array_equal(every(old.train)[0], layouts.pan(5))


def test_a_moved_source_keeps_its_fingerprint_and_leaves_no_store_behind(tmp_path, cache):
    path = layouts.frame_folders(tmp_path)
    before = load(path).fingerprint
    assert load(path.rename(tmp_path / "moved")).fingerprint == before
    assert len(stores(cache)) == 1


def test_a_truncated_store_is_rebuilt(tmp_path, cache):
    path = layouts.array_file(tmp_path)
    expected = every(load(path).test)
    os.truncate(stores(cache)[0], 1000)
    assert np.array_equal(every(load(path).test), expected)


def test_a_store_that_cannot_fit_is_refused_before_decoding(tmp_path, monkeypatch, cache):
    path = layouts.video_file(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    monkeypatch.delattr(decoding, "conform")
    with pytest.raises(OSError, match=r"100 frames at 2000x2000 need 1\.20 GB.*--cache"):
        load(path, size=(2000, 2000))
    assert not stores(cache)


def in_processes(count, function):
    processes = [multiprocessing.get_context("fork").Process(target=function) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


@forks
def test_a_killed_decode_leaves_nothing_that_looks_complete(tmp_path, cache):
    path = layouts.array_file(tmp_path)

    def die_at_the_end():
        decoding._sync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        load(path)

    assert in_processes(1, die_at_the_end) == [-signal.SIGKILL]
    assert np.array_equal(every(load(path).test)[-1], layouts.pan(100)[-5:])
    assert len(stores(cache)) == 1


@forks
def test_processes_on_a_cold_cache_decode_once(tmp_path, monkeypatch):
    path = layouts.array_file(tmp_path / "data")
    barrier, write = multiprocessing.get_context("fork").Barrier(3), store.write_store
    monkeypatch.setattr(
        store, "write_store", lambda *given: (write(*given), (tmp_path / f"{os.getpid()}.log").touch())
    )

    def read():
        barrier.wait()
        assert np.array_equal(every(load(path).test)[-1], layouts.pan(100)[-5:])

    assert in_processes(3, read) == [0, 0, 0]
    assert len(list(tmp_path.glob("*.log"))) == 1


def test_clips_travel_to_workers_and_check_their_indices(tmp_path):
    clips = load(layouts.array_file(tmp_path)).train
    assert torch.equal(pickle.loads(pickle.dumps(clips)).batch(torch.tensor([3, 0])), clips.batch([3, 0]))
    with pytest.raises(IndexError):
        clips.batch([len(clips)])


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mappings")
def test_neither_the_store_nor_its_source_stays_mapped(tmp_path, cache):
    data = load(layouts.array_file(tmp_path))
    every(data.train)
    maps = Path("/proc/self/maps").read_text()
    assert str(cache) not in maps
    assert str(tmp_path) not in maps
