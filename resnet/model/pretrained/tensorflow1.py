"""The name-keyed checkpoint bundles that the original ML-Images code writes."""

import dataclasses
import re
from pathlib import Path

import numpy as np

from resnet.comm.runtime import start_tensorflow
from resnet.errors import UserError
from resnet.model.pretrained.fitting import Pretrained, fitted, infer_spec

_PART = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")
_LOSS_COUNTERS = {"Variable", "Variable_1"}
_ML_IMAGES_CLASSES = 11166


def find_prefix(path: Path) -> Path | None:
    """The bundle that a prefix, one of its files, or its folder stands for."""
    if path.is_dir():
        return _newest_in(path)
    prefix = path.with_name(_PART.sub("", path.name))
    return prefix if Path(f"{prefix}.index").is_file() else None


def _newest_in(folder: Path) -> Path | None:
    prefixes = {index.stem: index.with_suffix("") for index in folder.glob("*.index")}
    state = folder / "checkpoint"
    # The state file often holds a path of the machine that trained, so only its last part counts.
    text = state.read_text(errors="replace") if state.is_file() else ""
    named = re.search(r'^model_checkpoint_path: "(?:.*/)?(.*)"', text, re.MULTILINE)
    if named and named[1] in prefixes:
        return prefixes[named[1]]
    if len({re.sub(r"-\d+$", "", name) for name in prefixes}) > 1:
        raise UserError(f"{folder} holds several checkpoints ({', '.join(sorted(prefixes)[:5])}); name one of them")
    return prefixes[max(prefixes, key=lambda name: (len(name), name))] if prefixes else None


def read_bundle(prefix: Path) -> Pretrained:
    start_tensorflow()
    import tensorflow as tf

    try:
        reader = tf.compat.v1.train.NewCheckpointReader(bytes(prefix.absolute()))
        names = set(reader.get_variable_to_shape_map())
        arrays = {name: np.asarray(reader.get_tensor(name)) for name in names if not _is_training_state(name)}
        step = int(reader.get_tensor("global_step")) if "global_step" in names else None
    except (tf.errors.OpError, RuntimeError, IndexError, ValueError) as error:
        reason = str(getattr(error, "message", error)).strip().partition("\n")[0]
        raise UserError(f"cannot read {prefix} ({reason}); copy its .index and .data files again") from None
    spec = infer_spec("mlimages", arrays, str(prefix))
    # Only multi-label pretraining has the loss's counters; the original fine-tunes with softmax, which
    # would make every score of a single logit 1.
    is_multi_label = names >= _LOSS_COUNTERS or spec.class_num in (1, _ML_IMAGES_CLASSES)
    spec = dataclasses.replace(spec, activation="sigmoid" if is_multi_label else "softmax")
    return Pretrained(spec, fitted(spec, arrays, str(prefix)), "tensorflow1", step)


def _is_training_state(name: str) -> bool:
    return name.endswith("/Momentum") or name == "global_step" or name in _LOSS_COUNTERS
