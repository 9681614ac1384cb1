"""The ablation of docs/accuracy.md: each method's mAP on a quarter of a training set that is held out.

usage: python benchmarks/ablation.py RECORDS WORK_DIR WIDTHxHEIGHT [ROW...]

RECORDS has no val/. The size is that of the frozen runs, in multiples of 14 px. Finished rows are not run again.
"""

import json
import sys
from pathlib import Path
from typing import Any

import resnet
from resnet.config.model import shape_of

Settings = dict[str, Any]
_COMMON: Settings = {
    "val_fraction": 0.25,
    "loss": "bce",
    "optimizer": "adamw",
    "lr_schedule": "cosine",
    "test_interval": 0,
}


def scaled(size: str, factor: float, cell: int) -> str:
    height, width = (cell * round(side * factor / cell) for side in shape_of(size))
    return f"{width}x{height}"


def frozen_rows(size: str) -> dict[str, Settings]:
    cached = {"pretrain_ckpt": "hf:facebook/dinov2-small", "cache_features": True, "image_size": size}
    cached |= {"view": "squash", "interpolation": "bicubic"}
    linear = cached | {"max_iter": 2000, "batch_size": 128, "lr": 1e-3, "head_dropout": 0.2, "head_bias": "frequency"}
    kernel = cached | {"head": "kernel", "max_iter": 0}
    return {
        "kernel": kernel,
        "linear": linear,
        "max": linear | {"head": "max"},
        "class_weights": linear | {"class_weights": "sqrt"},
        "balanced": linear | {"sampler": "balanced"},
        "asl": linear | {"loss": "asl"},
        "hill": linear | {"loss": "hill"},
        "flips": kernel | {"eval_flips": "horizontal"},
        "twice_the_area": kernel | {"image_size": scaled(size, 2**0.5, 14)},
        "base": kernel | {"pretrain_ckpt": "hf:facebook/dinov2-base"},
        "four_times_the_area": kernel | {"image_size": scaled(size, 2, 14)},
        "base_four_times": kernel | {"pretrain_ckpt": "hf:facebook/dinov2-base", "image_size": scaled(size, 2, 14)},
        "crop": kernel | {"view": "crop", "interpolation": "bilinear"},
        "csra": linear | {"head": "csra", "max_iter": 400, "batch_size": 32, "lr": 3e-3, "head_dropout": 0.0},
        "resnet50": kernel | {"pretrain_ckpt": "hf:timm/resnet50.a1_in1k", "image_size": scaled(size, 1.15, 32)},
        "pad": kernel | {"view": "pad"},
        "vit": kernel | {"pretrain_ckpt": "hf:google/vit-base-patch16-224", "image_size": scaled(size, 0.57, 16)},
    }


def fine_tuning_rows() -> dict[str, Settings]:
    base = {"pretrain_ckpt": "hf:timm/resnet18.a1_in1k", "image_size": 64, "max_iter": 150, "warmup": 15, "lr": 2e-3}
    base |= {"view": "squash", "rotate": False, "color_jitter": False, "head_bias": "frequency", "recompute_bn": 0}
    base |= {"random_crop": True}
    return {
        "fine_tuning": base,
        "recompute_bn": base | {"recompute_bn": 16},
        "rates": base | {"head_lr_factor": 5, "layer_decay": 0.8},
        "randaugment": base | {"randaugment": True},
        "mosaic": base | {"mosaic": 0.25},
        "progressive": base | {"start_size": 32, "resize_length": 100},
    }


def score(records: str, work: Path, name: str, settings: Settings) -> float:
    folder = work / name
    if not (result := folder / "scores.json").exists():
        config = resnet.TrainConfig(data_dir=records, model_dir=str(folder), **_COMMON | settings)
        result.write_text(json.dumps({"mAP": resnet.train(config).scores["mAP"]}))
    return float(json.loads(result.read_text())["mAP"])


def main(records: str, work: str, size: str, *names: str) -> None:
    rows = frozen_rows(size) | fine_tuning_rows()
    for name in names or rows:
        print(f"{name:20}{100 * score(records, Path(work), name, rows[name]):.1f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
