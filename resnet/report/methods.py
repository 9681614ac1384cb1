"""A paragraph on a run's data, splits, model and protocol. Every statement comes from what the run recorded."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from resnet.checkpoints import folder as checkpoints
from resnet.checkpoints.history import History
from resnet.config.inference import ReportConfig
from resnet.config.model import ModelSpec
from resnet.files import read_json
from resnet.inference.outputs import as_code
from resnet.inference.selection import thresholds_file
from resnet.inference.splits import Split, is_own_data
from resnet.inference.targets import FLAGS
from resnet.parts.backbones.standard import VARIANTS
from resnet.parts.backbones.transformers import TRANSFORMERS
from resnet.parts.heads.kernel import KERNEL
from resnet.records.manifest import read_manifest
from resnet.report.page import Scored
from resnet.report.settings import effective
from resnet.splits.runs import Origin
from resnet.version import VERSION

# A part of this name cites the work, by the words before the title.
_WORKS = {
    "resnet": "He et al., 2016. Deep Residual Learning for Image Recognition. CVPR.",
    "resnext": "Xie et al., 2017. Aggregated Residual Transformations for Deep Neural Networks. CVPR.",
    "excitation": "Hu et al., 2018. Squeeze-and-Excitation Networks. CVPR.",
    "mlimages": "Wu et al., 2019. Tencent ML-Images: A Large-Scale Multi-Label Image Database for Visual "
    "Representation Learning. IEEE Access 7.",
    "vit": "Dosovitskiy et al., 2021. An Image is Worth 16x16 Words: Transformers for Image Recognition at "
    "Scale. ICLR.",
    "dinov2": "Oquab et al., 2024. DINOv2: Learning Robust Visual Features without Supervision. TMLR.",
    "siglip": "Zhai et al., 2023. Sigmoid Loss for Language Image Pre-Training. ICCV.",
    "kernel": "Kar and Karnick, 2012. Random Feature Maps for Dot Product Kernels. AISTATS.",
    "platt": "Platt, 1999. Probabilistic Outputs for Support Vector Machines and Comparisons to Regularized "
    "Likelihood Methods. In Advances in Large Margin Classifiers.",
    "csra": "Zhu and Wu, 2021. Residual Attention: A Simple but Effective Method for Multi-Label Recognition. ICCV.",
    "asl": "Ridnik et al., 2021. Asymmetric Loss for Multi-Label Classification. ICCV.",
    "hill": "Zhang et al., 2021. Simple and Robust Loss Design for Multi-Label Learning with Missing Labels. "
    "arXiv:2112.07368.",
    "adamw": "Loshchilov and Hutter, 2019. Decoupled Weight Decay Regularization. ICLR.",
    "lars": "You et al., 2017. Large Batch Training of Convolutional Networks. arXiv:1708.03888.",
    "mixup": "Zhang et al., 2018. mixup: Beyond Empirical Risk Minimization. ICLR.",
    "randaugment": "Cubuk et al., 2020. RandAugment: Practical Automated Data Augmentation with a Reduced Search "
    "Space. NeurIPS.",
    "wilson": "Wilson, 1927. Probable Inference, the Law of Succession, and Statistical Inference. JASA 22.",
    "calibration": "Naeini et al., 2015. Obtaining Well Calibrated Probabilities Using Bayesian Binning. AAAI.",
    "kappa": "Cohen, 1968. Weighted Kappa: Nominal Scale Agreement with Provision for Scaled Disagreement or "
    "Partial Credit. Psychological Bulletin 70.",
}
_CITATION = re.compile(r" ?\0(\w*)\0")
_AFTER_YEAR = re.compile(r"(?<=\d{4})\. ")
_SPLITS = {"val": "validation", "test": "test", "train": "training"}
_LOSSES = {"bce": "binary cross-entropy", "softmax": "cross-entropy", "asl": "asymmetric", "mlimages": "ML-Images"}
_OPTIMIZERS = {"adamw": "AdamW", "mom": "SGD with momentum", "sgd": "SGD", "lars": "LARS"}
_AUGMENTATIONS = {
    **{"random_crop": "random crops", "zoom_out": "zooming out", "flip_horizontal": "horizontal flips"},
    **{"flip_vertical": "vertical flips", "quarter_turns": "quarter turns", "rotate": "rotations"},
    **{"color_jitter": "colour jitter", "randaugment": "RandAugment", "mosaic": "mosaics", "mixup": "mixup"},
    "augmentations": "augmentations of our own",
}
_VIEWS = {"crop": "cropped centrally and resized", "squash-crop": "cropped centrally and resized", "pad": "padded"}


def methods(config: ReportConfig, history: History, saved: Mapping[str, Any], split: Split, scored: Scored) -> str:
    origin = Origin.of(config.model_dir)
    runs = origin.lineage() if origin else []
    manifest = read_manifest(split.source.folder)
    grouped_by = manifest.grouped_by if manifest else None
    sentences = [
        *_data(config, history, saved, split, scored, origin),
        *_leakage(config, saved, split, origin, grouped_by),
        *_model(config, scored, runs),
        *_protocol(config, split, scored, grouped_by),
    ]
    text = " ".join(sentences)
    cited = sorted({_WORKS[key] for key in _CITATION.findall(text)})
    text = _CITATION.sub(lambda key: f" ({_AFTER_YEAR.split(_WORKS[key[1]])[0]})", text)
    return "\n".join(["# Methods\n", text, "\n## References\n", *(f"- {work}" for work in cited), ""])


def _cite(key: str) -> str:
    return f" \0{key}\0" if key in _WORKS else ""


def _data(
    config: ReportConfig,
    history: History,
    saved: Mapping[str, Any],
    split: Split,
    scored: Scored,
    origin: Origin | None,
) -> Iterator[str]:
    spec, name = scored.model.spec, _SPLITS.get(split.name, "separate")
    task = "one class" if spec.activation == "softmax" else "any number of classes"
    if spec.competing:
        asked = [f"one of {len(each.classes)} answers to {as_code(each.name)}" for each in spec.competing]
        others = spec.class_num - sum(len(each.classes) for each in spec.competing)
        task = "; ".join(asked + [f"and any number of the {others:,} other class(es)"] * bool(others))
    yield f"The task had {spec.class_num:,} classes, and each image had {task}."
    if origin:
        yield f"The model was trained on {checkpoints.newest_state(origin.folder)['data_count']:,} images."
        if split.name != "val" and (counts := history.series("val/images")[1]):
            yield f"Another {int(counts[-1]):,} were used for validation."
    yield f"It was scored on {scored.summary['images']:,} images of the {name} set."
    if split.name == "val" and is_own_data(config, saved):
        if saved.get("fold") is not None:
            yield f"That set was fold {saved['fold']} of a cross-validation."
        elif split.val_fraction:
            yield f"That set was drawn at random, each image having a chance of {split.val_fraction:.1%}."


def _leakage(
    config: ReportConfig, saved: Mapping[str, Any], split: Split, origin: Origin | None, grouped_by: str | None
) -> Iterator[str]:
    if origin and split.name != "train" and not (config.keep_copies or saved.get("keep_copies")):
        group = f", and none shared a group with one (by {as_code(grouped_by)})" if grouped_by else ""
        yield f"No scored image was a detected copy of a training image{group}."


def _thresholds(path: Path, split: Split) -> str:
    saved = read_json(thresholds_file(path))
    if "split" not in saved:
        return "at given thresholds"
    aims = [f"a {flag.removeprefix('min_')} of at least {as_code(saved[flag])}" for flag in FLAGS if saved.get(flag)]
    aim = f"{' and '.join(aims)} with 90% confidence, and otherwise for F1" if aims else "F1"
    missed = sum(each.get("meets_target") is False for each in saved["classes"])
    on = "this same" if saved["split"] == split.name == "val" else f"the {_SPLITS.get(saved['split'], 'given')}"
    unsure = f" (for {missed} class(es) the target could not be assured)" if missed else ""
    return f"at thresholds tuned on {on} set for {aim}{unsure}"


def _backbone(spec: ModelSpec) -> str:
    name = spec.architecture
    if name in TRANSFORMERS:
        return f"{TRANSFORMERS[name]} with {spec.depth} blocks of width {spec.width}{_cite(name)}"
    if name in VARIANTS:
        more = _cite("resnext") * (VARIANTS[name].groups > 1) + _cite("excitation") * VARIANTS[name].excites
        return f"ResNet-{spec.depth}{_cite('resnet')} in the variant {as_code(name)}{more}"
    return f"the ResNet-{spec.depth} of ML-Images{_cite(name)}" if name == "mlimages" else as_code(name)


def _weights(source: str) -> str:
    return as_code(source.removeprefix("hf:") if source.startswith("hf:") else Path(source).name)


def _model(config: ReportConfig, scored: Scored, runs: list[Origin]) -> Iterator[str]:
    model, spec = scored.model, scored.model.spec
    yield f"The backbone was {' together with '.join(_backbone(each) for each in (spec, spec.second) if each)}."
    if model.is_zero_shot:
        yield "Its linear head was made from the class names by SigLIP's text tower, without any labels."
    elif not runs:
        yield f"The weights of {_weights(config.model_dir)} were used as they were."
    else:
        first = effective(runs[-1].settings)
        sources = [_weights(first[key]) for key in ("pretrain_ckpt", "second_backbone") if first.get(key)]
        yield f"It started from {'the weights of ' + ' and '.join(sources) if sources else 'random weights'}."
    for number, run in enumerate(reversed(runs)):
        steps = model.step if run is runs[0] else checkpoints.newest_state(run.folder).get("step")
        yield from _training(effective(run.settings), spec, steps or 0, is_first=not number)
    if ordered := [as_code(question.name) for question in spec.questions if question.grades]:
        yield f"The answers to {', '.join(ordered)} were modelled as ordered grades."


def _training(settings: Mapping[str, Any], spec: ModelSpec, steps: int, is_first: bool) -> Iterator[str]:
    head = settings.get("head") or spec.head
    if head == KERNEL and (is_first or not steps):
        kernel = f"{spec.prototypes:,} random features of a quadratic kernel{_cite(KERNEL)}"
        yield (
            "With the backbone frozen, a head was fitted to its pooled features by ridge regression, with "
            f"{kernel if spec.random_features else 'a Gaussian kernel'}. Leave-one-out scores on the training set "
            f"chose the penalty and calibrated the outputs{_cite('platt')}."
        )
        if settings.get("name_prior"):
            yield "Embeddings of the class names were offered as a prior, whose weight those scores also chose."
    is_from_features = settings.get("cache_features") or (head == KERNEL and is_first)
    if is_from_features and (precision := settings.get("feature_precision", "float32")) != "float32":
        yield f"The training images' features were computed in {precision}, and all others in float32."
    if not steps:
        return
    what = "The head" if settings.get("cache_features") else "The network"
    stages = 0 if settings.get("cache_features") else settings.get("freeze_stages")
    frozen = f", with the backbone's stem and first {stages} stage(s) frozen," if stages else ""
    loss, optimizer = settings.get("loss", ""), settings.get("optimizer", "")
    yield (
        f"{what} ({as_code(head)} head{_cite(head) * (head != KERNEL)}){frozen} was {'then ' * (not is_first)}"
        f"trained for {steps:,} steps of {settings.get('global_batch_size')} images with the "
        f"{_LOSSES.get(loss, as_code(loss))} loss{_cite(loss)} and {_OPTIMIZERS.get(optimizer, as_code(optimizer))}"
        f"{_cite(optimizer)}, at a base learning rate of {settings.get('lr'):g} on a "
        f"{as_code(settings.get('lr_schedule'))} schedule."
    )
    used = [words + _cite(key) for key, words in _AUGMENTATIONS.items() if settings.get(key)]
    yield f"Training used {', '.join(used) or 'no augmentation'}."


def _protocol(config: ReportConfig, split: Split, scored: Scored, grouped_by: str | None) -> Iterator[str]:
    spec, summary = scored.model.spec, scored.summary
    (height, width), mirrors = spec.eval_shape, ", and scores were averaged over mirror images"
    how = _VIEWS.get(spec.view, "resized whole" if spec.view.startswith("squash") else "fitted")
    yield f"For scoring, images were {how} to {width}x{height} pixels{mirrors * (spec.eval_flips != 'none')}."
    if config.checkpoint == "best":
        yield "The checkpoint was chosen by its validation mAP."
    if Path(config.model_dir, "unfrozen").is_dir():
        yield "A frozen and a fine-tuned model were both scored on the validation set, and one was kept."
    at = "for each image's best class" if spec.activation == "softmax" else "at a score of 0.5"
    at = _thresholds(Path(config.thresholds), split) if config.thresholds else at
    classes = sum(bool(row.positives) for row in scored.findings.rows)
    units = "groups of images" if grouped_by else "images"
    yield (
        f"Mean average precision, not interpolated, over the {classes:,} classes with a positive image was "
        f"{summary['mAP']:.3f}. Its 95% interval, by a bias-corrected jackknife over {units}, was "
        f"{summary['mAP_low']:.3f} to {summary['mAP_high']:.3f}. Precision and recall were counted "
        f"{at}, and have score intervals"
        f"{_cite('wilson')}. The expected calibration error over ten equal bins{_cite('calibration')} was "
        f"{summary['calibration_error']:.4f}."
    )
    for name, figures in summary.get("questions", {}).items():
        kappa = figures.get("quadratic_kappa")
        more = f", and quadratic weighted kappa{_cite('kappa')} {kappa:.3f}" if kappa is not None else ""
        yield f"For {as_code(name)}, accuracy was {figures['accuracy']:.3f}{more}."
    yield f"The software was resnet-horovod {VERSION}."
