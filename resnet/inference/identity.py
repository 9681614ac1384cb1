"""One word for everything but the images that decides what `predict` and `features` write."""

import dataclasses
import hashlib
import json

import numpy as np

from resnet.config.predict import ImageSettings
from resnet.inference.formats import Format
from resnet.model.pretrained import Pretrained
from resnet.parts.plugins import plugin_digests
from resnet.version import VERSION

_JOURNAL_VERSION = 1
# These only say where things are, and what is found there counts instead. Any other setting counts, a new one too.
_PLACES = {"model_dir", "checkpoint", "dictionary", "thresholds", "plugins", "list", "images", "output", "result"}
_WITHOUT_EFFECT = {"share_work", "max_rejects", "overwrite"}


def identity_of(config: ImageSettings, model: Pretrained, form: Format) -> str:
    facts = {
        "version": [VERSION, _JOURNAL_VERSION],
        "settings": {name: value for name, value in vars(config).items() if name not in _PLACES | _WITHOUT_EFFECT},
        "plugins": plugin_digests(config.plugins),
        "model": dataclasses.asdict(model.spec),
        "format": [form.kind, form.selector and vars(form.selector)],
    }
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=_plain).encode())
    for name, value in sorted(model.weights.items()):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(value).data)
    return digest.hexdigest()[:24]


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray) else repr(value)
