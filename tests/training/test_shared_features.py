"""The cache of features that runs share."""

import contextlib
import dataclasses
import errno
import io
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from resnet import UserError
from resnet.comm.world import World
from resnet.config.execution import InferenceSettings
from resnet.config.model import ModelSpec
from resnet.config.pictures import AS_FILES_SAY
from resnet.config.records import RecordSettings
from resnet.evaluation.cache import filling, segments, store
from resnet.evaluation.cache.backbones import Backbones
from resnet.evaluation.cache.pictures import Pictures
from resnet.evaluation.cache.store import Places, Store
from resnet.inputs.pipeline import evaluation_batches
from resnet.inputs.selection import Subset
from resnet.model.network import Network
from resnet.model.variables import initial_weights
from resnet.records import open_splits
from tests import support

TINY = ModelSpec(architecture="v1.5", depth=18, width=2, class_num=3, image_size=32)
WEIGHTS = initial_weights(TINY, 0)
BACKBONE, VALUE_BYTES = "a" * 32, 1000


def picture(seed):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8)).save(file, "png")
    return file.getvalue()


def loose(files):
    return Pictures(len(files), files.__getitem__, AS_FILES_SAY)


def features(dataset, places=None, **fields):
    """Return them, and how many pictures' worth were computed."""
    found = filling.features_of(dataset, dataclasses.replace(TINY, **fields), WEIGHTS, World(), 1, places)
    assert found.features.is_complete and (found.seconds_each is None) == (not found.timings)
    return found.features, sum(each.pictures for each in found.timings)


def direct(dataset, **fields):
    spec = dataclasses.replace(TINY, **fields)
    (batch,) = evaluation_batches(dataset, World(), spec, len(dataset))
    return Network.frozen(spec, WEIGHTS).maps(batch.images), batch.labels


@pytest.fixture
def records(shapes):
    with contextlib.closing(open_splits(shapes / "train", RecordSettings(), World())[0]) as dataset:
        yield dataset


def test_a_picture_is_found_in_any_order_and_under_any_labels(records, monkeypatch):
    monkeypatch.setattr(filling, "_FIRST_BATCHES", 1)
    assert filling.count_cached(records, TINY, WEIGHTS) == 0
    assert features(Subset(records, np.arange(40, 0, -2)))[1] == 20 == filling.count_cached(records, TINY, WEIGHTS)
    (whole, computed), (maps, labels) = features(records), direct(records)
    assert (computed, whole.cached) == (24, 20)
    np.testing.assert_allclose(whole.maps, maps, rtol=1e-4, atol=1e-6)
    np.testing.assert_array_equal(whole.labels.dense(), labels)
    monkeypatch.setattr(Network, "frozen", None)
    records.schema = dataclasses.replace(records.schema, ignores_unlisted=True)
    again = features(records)[0]
    assert (again.maps == whole.maps).all() and (again.labels.dense() == -1).any() and labels.min() == 0
    assert (features(loose([records.read(7).image]))[0].maps == whole.maps[7]).all()


@pytest.mark.parametrize("head", ["linear", "csra"])
def test_each_mirror_image_is_an_entry(head):
    pictures = loose([picture(seed) for seed in range(4)])
    counts = [features(pictures, head=head, eval_flips=flips)[1] for flips in ("none", "horizontal", "none", "both")]
    assert counts == [4, 2, 0, 2]
    cached, maps = (
        features(pictures, head=head, eval_flips="both")[0],
        direct(pictures, head=head, eval_flips="both")[0],
    )
    np.testing.assert_allclose(cached.maps, maps, rtol=2e-3, atol=1e-6)
    assert filling.count_cached(pictures, dataclasses.replace(TINY, head=head, eval_flips="both"), WEIGHTS) == 4


def test_copies_are_computed_once_and_bad_pictures_are_never_kept():
    files = [b"torn", picture(0), picture(1), b"torn", picture(0)]
    found, computed = features(loose(files))
    assert (computed, list(found.bad), found.readable().tolist()) == (2, [0, 3], [1, 2, 4])
    assert (found.maps[1] == found.maps[4]).all() and (found.maps[1] != found.maps[2]).any()
    assert features(loose(files))[0].bad == found.bad
    assert features(loose([picture(2), *files[1:]]))[1] == 1


def test_a_file_that_changes_between_hashing_and_computing_is_not_kept():
    versions = iter([picture(0), picture(1)])
    assert "changed" in features(Pictures(1, lambda _: next(versions), AS_FILES_SAY))[0].bad[0]
    assert features(loose([picture(0), picture(1)]))[1] == 2


def test_features_that_are_not_finite_are_not_kept(monkeypatch):
    with monkeypatch.context() as patch:
        maps = Network.maps
        patch.setattr(Network, "maps", lambda *given: maps(*given) * np.nan)
        features(loose([picture(0)]))
    assert np.isfinite(features(loose([picture(0)]))[0].maps).all()


@pytest.mark.parametrize("kernels", ["auto", "tensorflow"])
@pytest.mark.parametrize("architecture", ["dinov2", "siglip"])
def test_features_do_not_depend_on_their_batch(kernels, architecture):
    spec = ModelSpec(architecture=architecture, depth=1, width=384, class_num=3, image_size=48)
    weights, files, speed = (
        initial_weights(spec, 0),
        list(map(picture, range(17))),
        InferenceSettings(cpu_kernels=kernels),
    )
    together = filling.features_of(loose(files), spec, weights, World(), 1, speed=speed).features
    shutil.rmtree(store.shared_folder())
    apart = filling.features_of(loose([files[16], files[5], files[2]]), spec, weights, World(), 1, speed=speed).features
    assert apart.cached == 0
    np.testing.assert_array_equal(apart.maps, together.maps[[16, 5, 2]])


@pytest.mark.parametrize("trouble", [None, "off", "small", "file", "full", "read-only"])
def test_a_stopped_pass_goes_on_whatever_ails_the_cache(records, tmp_path, monkeypatch, trouble):
    if trouble in ("off", "small"):
        monkeypatch.setenv(store.SIZE_VARIABLE, "0" if trouble == "off" else "1e-9")
    elif trouble == "file":
        (tmp_path / "file").touch()
        monkeypatch.setenv("RESNET_CACHE_DIR", str(tmp_path / "file"))
    elif trouble in ("full", "read-only"):
        write, code = segments.Segments.write, errno.EDQUOT if trouble == "full" else errno.EROFS

        def refuse(self, entries):
            if self.folder == store.shared_folder():
                raise OSError(code, os.strerror(code))
            write(self, entries)

        monkeypatch.setattr(segments.Segments, "write", refuse)
    with contextlib.closing(Backbones(TINY, WEIGHTS, AS_FILES_SAY, World(), Places(tmp_path))) as backbones:
        next(filling.fill(filling.blank(records, TINY, World()), records, backbones, World(), 1))
    assert features(records, Places(tmp_path))[1] == 44 - 16
    assert (tmp_path / store.FOLDER).exists() == bool(trouble) != bool(list(store.shared_folder().glob("*")))


def entries(numbers):
    return {number.to_bytes(33, "little"): bytes([number % 256]) * VALUE_BYTES for number in numbers}


def put(numbers, into=None, backbone=BACKBONE):
    into = into or Store(backbone, VALUE_BYTES, Places())
    for key, value in entries(numbers).items():
        into.add(key, value)
    into.save()


def present(numbers, backbone=BACKBONE):
    found = dict(Store(backbone, VALUE_BYTES, Places()).read(list(entries(numbers))))
    assert found.items() <= entries(numbers).items()
    return sorted(int.from_bytes(key, "little") for key in found)


def test_no_damage_gives_a_wrong_entry_and_a_second_copy_mends_it():
    put(range(3))
    (path,) = store.shared_folder().iterdir()
    sound = path.read_bytes()
    for place in range(0, len(sound), 13):
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
        assert len(present(range(3))) == 2
        path.write_bytes(sound[:place])
        assert len(present(range(3))) < 3
    put([2])
    assert present(range(3)) == [0, 1, 2]
    path.rename(path.with_name(path.name.replace(BACKBONE, "b" * 32)))
    assert present(range(3), "b" * 32) == []


def test_a_cache_that_vanishes_in_use_is_begun_again():
    put(range(3))
    kept = Store(BACKBONE, VALUE_BYTES, Places())
    assert kept.lists(list(entries(range(4)))).tolist() == [True, True, True, False]
    shutil.rmtree(store.shared_folder())
    assert not list(kept.read(list(entries(range(3)))))
    put([5], kept)
    assert present(range(9)) == [5]


@pytest.mark.parametrize("bound", ["size", "disk", "files"])
def test_the_least_recently_used_goes_first(monkeypatch, bound):
    if bound == "size":
        monkeypatch.setenv(store.SIZE_VARIABLE, "3.5e-6")
    elif bound == "disk":
        usage = shutil.disk_usage(".")
        used = lambda folder: sum(path.stat().st_size for path in folder.iterdir())  # noqa: E731
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=14_000 - used(folder)))
    else:
        monkeypatch.setattr(segments, "_MOST_FILES", 3)
    for number in range(3):
        put([number])
        newest = max(store.shared_folder().iterdir(), key=os.path.getmtime)
        os.utime(newest, (number, number))
    (mine := store.shared_folder() / "notes.txt").touch()
    os.utime(mine, (0, 0))
    assert present([0]) == [0]
    put([3], backbone="b" * 32)
    assert (present(range(4)), present([3], "b" * 32), mine.exists()) == ([0, 2], [3], True)


def test_a_set_that_outgrows_the_cache_keeps_its_beginning_there(monkeypatch, tmp_path):
    monkeypatch.setenv(store.SIZE_VARIABLE, "3.5e-6")
    one_pass = Store(BACKBONE, VALUE_BYTES, Places(tmp_path))
    for number in range(5):
        put([number], one_pass)
    assert present(range(5)) == [0, 1, 2]
    assert dict(Store(BACKBONE, VALUE_BYTES, Places(tmp_path)).read(list(entries(range(5))))) == entries(range(5))


def test_jobs_that_write_read_and_evict_at_once_see_only_sound_entries(monkeypatch):
    monkeypatch.setenv(store.SIZE_VARIABLE, "5e-5")

    def job(seed):
        hits = 0
        for numbers in np.random.default_rng(seed).integers(0, 200, (30, 5)).tolist():
            put(numbers)
            hits += len(present(range(200)))
        return hits

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(job, range(4)))
    put([0])
    assert sum(path.stat().st_size for path in store.shared_folder().iterdir()) <= 50_000


def test_a_cache_that_nobody_may_change_still_serves(monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    put([0])
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(segments, "atomic_writer", refuse)
    put([1])
    assert present(range(2)) == [0] and "set RESNET_CACHE_DIR" in caplog.text


def test_tests_and_their_commands_have_a_cache_of_their_own(tmp_path_factory):
    assert store.shared_folder().is_relative_to(tmp_path_factory.getbasetemp())
    assert support.environment()["RESNET_CACHE_DIR"] == str(store.shared_folder().parent)


def test_the_cache_is_private(monkeypatch, caplog):
    put([0])
    store.shared_folder().chmod(0o777)
    assert present([0]) == [0] and stat.S_IMODE(store.shared_folder().stat().st_mode) == 0o700
    folder, other = store.shared_folder(), os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    folder.rename(store.shared_folder())
    assert present([0]) == [] and "belongs to another user" in caplog.text


@pytest.mark.parametrize("size", ["10GB", "-1", "nan"])
def test_a_size_that_is_no_number_is_refused(monkeypatch, size):
    monkeypatch.setenv(store.SIZE_VARIABLE, size)
    with pytest.raises(UserError, match="use a number of gigabytes"):
        put([0])
