from types import SimpleNamespace

import pytest

from resnet.config.execution import InferenceSettings
from resnet.config.model import ModelSpec
from resnet.model import backend

NARROW, WIDE = SimpleNamespace(has_bfloat16=True), SimpleNamespace(has_bfloat16=False)


@pytest.mark.parametrize(
    ("precision", "features", "kernels", "said"),
    [
        ("float32", set(), None, []),
        ("bfloat16", {"avx2", "avx512_fp16"}, WIDE, ["no instructions for bfloat16"]),
        ("float16", {"avx512_bf16"}, None, ["no instructions for float16"]),
        ("bfloat16", {"amx_bf16"}, None, ["often faster"]),
        ("bfloat16", {"amx_bf16"}, WIDE, ["often faster"]),
        ("bfloat16", {"amx_bf16"}, NARROW, []),
        ("int8", {"avx2", "sse4a"}, WIDE, ["slow at int8"]),
        ("int8", {"avx2", "sse4a", "vaes"}, WIDE, []),
    ],
)
def test_a_slow_precision_is_named_once(precision, features, kernels, said, monkeypatch, caplog):
    monkeypatch.setattr(backend.library, "processor_features", lambda: features)
    monkeypatch.setattr(backend, "_kernels", lambda *_: kernels)
    backend._warn_once.cache_clear()
    for _ in range(2):
        backend.Backend.for_inference(ModelSpec(class_num=2), InferenceSettings(precision=precision))
    assert all(words in line for words, line in zip(said, caplog.messages, strict=True))
