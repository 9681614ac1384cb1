import collections
import os
import shutil
import statistics
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Before any test imports TensorFlow, as the commands do.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    from tests import support

    folder = str(tmp_path_factory.mktemp("cache"))
    os.environ["RESNET_CACHE_DIR"] = support.STARTING_ENVIRONMENT["RESNET_CACHE_DIR"] = folder
    for environment in (os.environ, support.STARTING_ENVIRONMENT):
        environment.pop("RESNET_FEATURE_CACHE_GB", None)
    return Path(folder)


@pytest.fixture(autouse=True)
def _no_shared_features(_private_cache):
    """A test sees no features of an earlier test or of a wider fixture, and leaves none."""

    def clear():
        for folder in _private_cache.glob("features-*"):
            shutil.rmtree(folder)

    clear()
    yield
    clear()


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Generated records: 44 in train/, which no batch size here divides, and 21 in val/."""
    from resnet.prepare.synthetic import make_dataset

    return make_dataset(tmp_path_factory.mktemp("shapes"), train=44, val=21)


def pytest_collection_modifyitems(items):
    """Files of slow tests go first, so that no worker is left alone with one at the end."""
    is_slow = collections.defaultdict(list)
    for item in items:
        is_slow[item.path].append(any(map(item.get_closest_marker, ("slow", "cluster"))))
    shares = {path: statistics.mean(marks) for path, marks in is_slow.items()}
    items.sort(key=lambda item: -shares[item.path])
