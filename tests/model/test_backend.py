import pytest

from resnet.config.execution import InferenceSettings
from resnet.config.model import ModelSpec
from resnet.model import backend


@pytest.mark.parametrize(
    ("precision", "features", "said"),
    [
        ("float32", set(), []),
        ("bfloat16", {"avx2", "avx512_fp16"}, ["no instructions for bfloat16"]),
        ("float16", {"avx512_bf16"}, ["no instructions for float16"]),
        ("bfloat16", {"amx_bf16"}, ["often faster"]),
    ],
)
def test_a_slow_precision_is_named_once(precision, features, said, monkeypatch, caplog):
    monkeypatch.setattr(backend.library, "processor_features", lambda: features)
    backend._warn_of_slow.cache_clear()
    for _ in range(2):
        backend.Backend.for_inference(ModelSpec(class_num=2), InferenceSettings(precision=precision, xla=True))
    assert all(words in line for words, line in zip(said, caplog.messages, strict=True))
