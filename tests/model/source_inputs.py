"""Store what timm and transformers make of pictures that are not square, under many configurations.

Run this file with a Python that has torch, torchvision, timm and transformers. It needs nothing of ours.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

STORED = Path(__file__).with_suffix(".json")
SHAPES = ((300, 450), (400, 260))
_CROP = {"do_center_crop": True, "crop_size": 96}
# The model's type, and its preprocessor_config.json or timm's pretrained_cfg.
CASES = {
    "vit defaults": ("vit", {"image_processor_type": "ViTImageProcessor"}),
    "vit oblong": ("vit", {"size": {"height": 96, "width": 128}, "image_mean": [0.1, 0.2, 0.3], "image_std": 0.4}),
    "vit list": ("vit", {"size": [128, 96], "do_normalize": False, "rescale_factor": 0.005}),
    "vit unscaled": ("vit", {"size": 96, "do_rescale": False, "image_mean": [120] * 3, "image_std": [60] * 3}),
    "vit has no crop_pct": ("vit", {"size": 96, "crop_pct": 0.5}),
    "vit squashed and cropped": ("vit", {"size": 128, **_CROP}),
    "vit cropped": ("vit", {"size": {"shortest_edge": 128}, **_CROP}),
    "deit defaults": ("vit", {"feature_extractor_type": "DeiTFeatureExtractor"}),
    "clip": ("vit", {"image_processor_type": "CLIPImageProcessor", "size": 128, "crop_size": 96}),
    "siglip defaults": ("vit", {"image_processor_type": "SiglipImageProcessorFast"}),
    "bit defaults": ("dinov2", {"image_processor_type": "BitImageProcessor"}),
    "bit squashed": ("dinov2", {"size": {"height": 96, "width": 96}, "do_center_crop": False}),
    "convnext defaults": ("resnet", {"image_processor_type": "ConvNextImageProcessor"}),
    "convnext small": ("resnet", {"size": 112}),
    "convnext cropped twice": ("resnet", {"size": 120, "crop_pct": 0.8, **_CROP}),
    "timm defaults": ("timm", {}),
    "timm has a test size": ("timm", {"input_size": [3, 96, 96], "test_input_size": [3, 128, 128], "test_crop_pct": 1}),
    "timm oblong": ("timm", {"input_size": [3, 96, 144], "crop_pct": 0.75, "interpolation": "bilinear"}),
    "timm squashed": ("timm", {"input_size": [3, 96, 96], "crop_mode": "squash", "crop_pct": 1.0}),
    "timm squashed and cropped": ("timm", {"input_size": [3, 96, 144], "crop_mode": "squash", "crop_pct": 0.75}),
    "timm border": ("timm", {"crop_mode": "border", "crop_pct": 1.0, "mean": [0.5] * 3, "std": [0.5] * 3}),
}


def picture(height, width):
    """Red grows downwards and green to the right, so a pixel's colour tells where it came from."""
    down, across = np.meshgrid(np.linspace(0, 255, height), np.linspace(0, 255, width), indexing="ij")
    return np.stack([down, across, np.full_like(down, 40)], axis=-1).round().astype(np.uint8)


def summary(normalised):
    """The height and width, and three pixels on the diagonal."""
    height, width, _ = normalised.shape
    pixels = [normalised[int(share * height), int(share * width)] for share in (0.05, 0.4, 0.95)]
    return {"shape": [height, width], "pixels": np.array(pixels, float).round(3).tolist()}


def _transform(kind, settings, folder):
    import timm
    import transformers

    if kind == "timm":
        (folder / "config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": settings}))
        model = timm.create_model(f"local-dir:{folder}")
        return timm.data.create_transform(**timm.data.resolve_data_config({}, model=model))
    (folder / "config.json").write_text(json.dumps({"model_type": kind}))
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    return lambda image: processor(image, return_tensors="pt").pixel_values[0]


def main():
    lines = []
    for name, (kind, settings) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            transform = _transform(kind, settings, Path(folder))
        inputs = (transform(Image.fromarray(picture(*shape))).permute(1, 2, 0).numpy() for shape in SHAPES)
        lines.append(f'"{name}":{json.dumps(list(map(summary, inputs)), separators=(",", ":"))}')
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
