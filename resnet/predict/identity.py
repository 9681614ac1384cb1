"""One word for everything but the images that decides what `predict` and `features` write."""

import dataclasses
import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from resnet.config.predict import ImageSettings
from resnet.model.pretrained import Pretrained
from resnet.parts.plugins import plugin_digests
from resnet.predict.formats import Format
from resnet.version import VERSION

_JOURNAL_VERSION = 2
# These only say where things are, and what is found there counts instead. Any other setting counts, a new one too.
_PLACES = {"model_dir", "checkpoint", "dictionary", "thresholds", "plugins", "list", "images", "output", "result"}
_WITHOUT_EFFECT = {"share_work", "max_rejects", "stall_timeout", "overwrite"}
_FACTS_OF_VERSION_1 = {
    "settings": "encoding activation image_size view eval_crop interpolation eval_flips bands pixel_range precision "
    "xla cpu_kernels batch_size format top_k top_k_pred threshold",
    "model": "architecture head depth width transformer batch_norm_epsilon class_num class_names activation "
    "head_dropout prototypes rendering image_size eval_size view eval_crop interpolation eval_flips mean std",
}


def identity_of(config: ImageSettings, model: Pretrained, form: Format) -> str:
    return _digest(_facts(config, model, form), model)


def identity_in_version_1(config: ImageSettings, model: Pretrained, form: Format) -> str:
    """What release 7b828c4 called the same run."""
    facts = _facts(config, model, form)
    facts["version"] = ["0.1.0", 1]
    for group, names in _FACTS_OF_VERSION_1.items():
        facts[group] = {name: value for name, value in facts[group].items() if name in names.split()}
    facts["plugins"] = [_source_of(plugin) for plugin in config.plugins.split(",") if plugin]
    return _digest(facts, model)


def _source_of(plugin: str) -> bytes | str:
    path = Path(getattr(sys.modules.get(plugin), "__file__", None) or plugin).expanduser()
    return path.read_bytes() if path.is_file() else plugin


def _facts(config: ImageSettings, model: Pretrained, form: Format) -> dict[str, Any]:
    return {
        "version": [VERSION, _JOURNAL_VERSION],
        "settings": {name: value for name, value in vars(config).items() if name not in _PLACES | _WITHOUT_EFFECT},
        "plugins": plugin_digests(config.plugins),
        "model": dataclasses.asdict(model.spec),
        "format": [form.kind, form.selector and vars(form.selector)],
    }


def _digest(facts: dict[str, Any], model: Pretrained) -> str:
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=_plain).encode())
    for name, value in sorted(model.weights.items()):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(value).data)
    return digest.hexdigest()[:24]


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray) else repr(value)
