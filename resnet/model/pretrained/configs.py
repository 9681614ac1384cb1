"""What the readers of timm's and transformers' configurations share.

Each key is obeyed, known to change no score, refused by name, or reported as unknown. Nothing is dropped in silence.
"""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from resnet.config.model import ModelSpec, parse_size
from resnet.errors import UserError

log = logging.getLogger(__name__)
Config = Mapping[str, Any]
Fields = dict[str, Any]  # of a ModelSpec, where a value may be Unmet
# Both libraries resize as Pillow does, so their bilinear filter is not our plain one.
FILTERS = {"bilinear": "bilinear-antialias", "bicubic": "bicubic"}
# Transformers writes these for every model. They do not change the scores that it computes in float32.
BOOKKEEPING = {
    *("_name_or_path", "_commit_hash", "_attn_implementation_autoset", "attn_implementation", "architectures"),
    *("model_type", "transformers_version", "dtype", "torch_dtype", "return_dict", "use_cache", "finetuning_task"),
    *("output_hidden_states", "output_attentions", "chunk_size_feed_forward", "gradient_checkpointing"),
    *("is_encoder_decoder", "initializer_range", "label2id", "num_labels"),
}


class Unmet(NamedTuple):
    """A setting of the activation or the view that is not built here. Fine-tuning chooses its own, and needs none."""

    setting: str


def with_fields(spec: ModelSpec, fields: Fields) -> tuple[ModelSpec, dict[str, str]]:
    """The described model, and its unmet settings, each under the flag that can stand in for it."""
    unmet = {name: value.setting for name, value in fields.items() if isinstance(value, Unmet)}
    return dataclasses.replace(spec, **{name: fields[name] for name in fields if name not in unmet}), unmet


def require(config: Config, required: Config, weights: Path) -> None:
    """`required` has the one value that is built here of each setting that no tensor would give away."""
    for key, value in required.items():
        if config.get(key) not in (None, value):
            cure = f"with {key}={value}" if value is not None else "without that"
            raise UserError(f"{weights} has {key}={config[key]}, which is not built here; give a model {cure}")


def warn_of_unknown(config: Config, known: Collection[str], path: Path) -> None:
    """The libraries pass over keys that they do not know, but a later release may have given these a meaning."""
    if unknown := [key for key, value in config.items() if key not in known and value is not None]:
        log.warning("WARNING: %s has keys that are unknown here, and not obeyed: %s", path, ", ".join(unknown))


def warn_of_assumed(spec: ModelSpec, weights: Path, missing: str) -> None:
    crop = f" --eval_crop={spec.eval_crop:g}" if spec.view == "crop" else ""
    log.warning(
        "WARNING: there is no %s beside %s, so its scores may be wrong. Assuming a mean of %s, a deviation of %s, and "
        "outside training --image_size=%s --view=%s%s --interpolation=%s",
        *(missing, weights, spec.mean, spec.std, spec.image_size, spec.view, crop, spec.interpolation),
    )


def classes(config: Config, names: Any, count: int) -> Fields:
    """The activation is that of transformers' pipeline. `names` is a list, a mapping from numbers as text, or None."""
    problem = config.get("problem_type")
    activation: str | Unmet = "sigmoid" if problem == "multi_label_classification" or count == 1 else "softmax"
    if problem not in (None, "single_label_classification", "multi_label_classification"):
        activation = Unmet(f"problem_type={problem}")
    if isinstance(names, Mapping):
        names = [names.get(str(number), number) for number in range(count)] if names else None
    class_names = tuple(map(str, names)) if names and len(names) == count else None
    return {"class_num": count, "class_names": class_names, "activation": activation}


def colours(mean: Any, std: Any, white: float = 1) -> Fields:
    """`white` is the value of a white pixel before it is normalised."""
    mean, std = (np.broadcast_to(np.array(each, float), 3) / white for each in (mean, std))
    if not (np.isfinite([mean, std]).all() and std.all()):
        raise ValueError(f"a mean of {mean} and a deviation of {std}")
    return {"mean": tuple(mean.tolist()), "std": tuple(std.tolist())}


def central_view(view: str, height: int, width: int, share: float = 1) -> Fields:
    """The view "crop" or "squash" of the central `share` of a picture."""
    fields = {"image_size": parse_size(f"{width}x{height}"), "view": view}
    if not 0 < share <= 1:
        return fields | {"view": Unmet(f"a crop of {share:.3g} times the picture")}
    if view == "squash" and share == 1:
        return fields
    return fields | {"view": "squash-crop" if view == "squash" else view, "eval_crop": share}
