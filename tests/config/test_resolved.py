import pickle
import typing

import pytest

from resnet import TrainConfig, UserError
from resnet.config.resolved import DataFacts, ResolvedSettings
from resnet.training.setup.resolve import resolve


@pytest.mark.parametrize("asked", [{}, {"cache_features": True, "warmup_epochs": 2}, {"config": "ml-images"}])
def test_every_resolved_setting_has_the_type_that_mypy_assumes(asked):
    settings = resolve(TrainConfig(**asked), DataFacts(1000, 11166), 1).settings
    for name, kind in typing.get_type_hints(ResolvedSettings).items():
        if typing.get_origin(kind) is not typing.ClassVar:
            assert isinstance(getattr(settings, name), kind), name


def test_a_refused_value_survives_the_way_back_from_another_process():
    with pytest.raises(UserError) as refused:
        TrainConfig(lr=-1)
    assert str(pickle.loads(pickle.dumps(refused.value))) == "--lr=-1: use a value of at least 0"
