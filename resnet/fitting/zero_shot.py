"""A fit without pictures: the text tower of an image-text model turns the class names into a linear head."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from resnet.checkpoints import file, folder
from resnet.checkpoints.file import MODEL, ZERO_SHOT, Checkpoint
from resnet.checkpoints.lock import FolderLock, write_in
from resnet.comm.joining import joined
from resnet.comm.runtime import start_tensorflow
from resnet.config.fit import ZeroShotRequest
from resnet.errors import UserError
from resnet.fitting.choices import RECIPE_FILE
from resnet.fitting.survey import SIGLIP
from resnet.guard import refuse_url
from resnet.inference.weights import UNTUNED, describe
from resnet.model.pretrained import Pretrained, hub, load_weights
from resnet.model.variables import check_other_size
from resnet.records.dictionary import Dictionary, read_dictionary
from resnet.training.reporting import SETTINGS_FILE

log = logging.getLogger(__name__)
# A new checkpoint would hide these weights, or be taken for part of this run.
_OF_OTHER_MODELS = (SETTINGS_FILE, RECIPE_FILE, folder.BEST, hub.WEIGHTS_FILE, "*.ckpt*.index")
_ROUNDING = 1e-3  # Another processor embeds the same texts within this.


def fit_zero_shot(request: ZeroShotRequest) -> None:
    """Every rank must call this, though rank 0 does all the work."""
    with joined(request.stall_timeout) as world:
        world.on_root(lambda: _fit(request))


def _fit(request: ZeroShotRequest) -> None:
    top, path = request.model_dir, folder.path_for(request.model_dir, 0)
    dictionary = read_dictionary(request.dictionary, request.encoding, request.label_offset)
    _refuse_other_models(top)
    model = _model(request, dictionary)
    tensors = {MODEL + name: value for name, value in model.weights.items()}
    checkpoint = Checkpoint(model.spec, 0, tensors, {ZERO_SHOT: True})
    lock = FolderLock(top)
    try:
        _refuse_other_models(top)  # A run may have begun meanwhile.
        if request.overwrite or not path.exists():
            write_in(top, lambda: file.write(path, checkpoint))
        elif not _is_same(file.read(path), checkpoint):
            raise UserError(
                f"{top} holds a model of other names, descriptions or flags, so it is not replaced; "
                "use another --model_dir, or add --overwrite"
            )
    finally:
        lock.release()
    log.info("%s", describe(model))
    log.warning(UNTUNED)
    log.info("The model is in %s; try: resnet predict --model_dir=%s PICTURE", top, top)


def _refuse_other_models(top: Path) -> None:
    """Even --overwrite replaces nothing that was learned from labels."""
    refuse_url(top)
    others = [path for pattern in _OF_OTHER_MODELS for path in top.glob(pattern)]
    others += [path for path in folder.oldest_first(top) if ZERO_SHOT not in folder.newest_state(path)]
    if others:
        raise UserError(
            f"{top} holds {others[-1].name}, which a fit without labels does not write; use another --model_dir, "
            "or to go on with a run there, give its --list or --data_dir again"
        )


def _model(request: ZeroShotRequest, dictionary: Dictionary) -> Pretrained:
    if request.single_label and len(dictionary.names) < 2:
        raise UserError(f"--single_label chooses among classes, but {request.dictionary} has one; drop the flag")
    start_tensorflow()
    from resnet.training.solving.names import class_texts, zero_shot_head

    backbone = load_weights(source := request.weights or SIGLIP)
    check_other_size(backbone.spec, request.view.get("image_size"), "image_size")
    if (texts := class_texts(source, dictionary.names, dictionary.descriptions)) is None:
        raise UserError(
            f"{source} has no text tower to read class names with; "
            "drop --pretrain_ckpt, name a whole SigLIP model, or give labels as --list"
        )
    spec = dataclasses.replace(
        backbone.spec,
        class_num=len(texts),
        class_names=tuple(dictionary.names),
        activation="softmax" if request.single_label else "sigmoid",
        **{"view": "squash", **request.view},
    )
    return dataclasses.replace(backbone, spec=spec, weights=backbone.weights | zero_shot_head(texts, spec))


def _is_same(old: Checkpoint, new: Checkpoint) -> bool:
    return old.spec == new.spec and all(
        np.allclose(old.tensors[name], value, rtol=0, atol=_ROUNDING) for name, value in new.tensors.items()
    )
