"""Store what timm and transformers compute, for small networks with seeded weights and for published ones.

Run this file with a Python that has torch, timm and transformers. It needs nothing of ours.
"""

import json
import tempfile
import zlib
from pathlib import Path

import numpy as np

STORED = Path(__file__).with_suffix(".json")
PUBLISHED = STORED.with_name("published_outputs.json")
# Each model's own size for ViT, whose position embeddings then stay as they are; else no square.
PUBLISHED_SIZES = {
    "facebook/dinov2-small": ["140x100"],
    "google/vit-base-patch16-224": ["224x224", "64x112"],
    "google/siglip-base-patch16-224": ["224x224", "112x64"],
    "microsoft/resnet-50": ["130x97"],
}
TEXT_MODEL, TEXT_OUTPUTS = "google/siglip-base-patch16-224", STORED.with_name("text_outputs.json")
TEXTS = [
    "a photo of sky.",
    "  A Photo of JET_planes,\tcars/trucks & <b>x-rays</b>! ",
    "Stra\u00dfe in K\u00f6ln, \u0130zmir, cafe\u0301 \u2013 \ufb01sh\u00a0\uff21\u2019s",
    "\u732b \u043a\u043e\u0448\u043a\u0430 \U0001f408 c17",
    "",
    "very long " * 40,
]
EVERY = 16  # of a published model's outputs, one in so many is stored
HEIGHT, WIDTH, CLASSES = 37, 50, 5  # odd maps for the pools, and no multiple of a patch
TIMM_WIDTHS = {"resnet18d": 4, "wide_resnet50_2": 2, "seresnext26t_32x4d": 16}
TRANSFORMER = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 8}
TRANSFORMERS = {  # the first shrinks its position embeddings, and the second stretches them
    "Dinov2ForImageClassification": TRANSFORMER | {"image_size": 72},
    "ViTForImageClassification": TRANSFORMER | {"image_size": 24, "intermediate_size": 20},
    "SiglipForImageClassification": {"vision_config": TRANSFORMER | {"image_size": 32, "intermediate_size": 20}},
    "ResNetForImageClassification": {"embedding_size": 2, "hidden_sizes": [8, 16, 32, 64], "depths": [2, 2, 2, 2]},
}


def seeded(shapes):
    def tensor(name, shape):
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        if len(shape) > 1:
            return values / np.sqrt(np.prod(shape[1:]) if name.endswith("weight") else 1)
        return values / 5 if name.endswith(("bias", "mean")) else np.exp(values / 5)

    return {name: tensor(name, shape).astype(np.float32) for name, shape in shapes.items()}


def pixels():
    return np.random.RandomState(0).randint(0, 256, (2, HEIGHT, WIDTH, 3)).astype(np.uint8)


def blocks(size):
    """One picture of coloured squares, which a trained network tells apart better than noise."""
    width, height = map(int, size.split("x"))
    coarse = np.random.RandomState(1).randint(0, 256, (1, 20, 20, 3)).astype(np.uint8)
    return coarse.repeat(12, 1).repeat(12, 2)[:, :height, :width]


def _published_outputs(name, size):
    import huggingface_hub
    import torch
    import transformers

    colours = json.loads(Path(huggingface_hub.hf_hub_download(name, "preprocessor_config.json")).read_text())
    images = (blocks(size) / 255 - colours["image_mean"]) / colours["image_std"]
    images = torch.tensor(images, dtype=torch.float32).permute(0, 3, 1, 2)
    if "dinov2" in name:  # it has no classifier; these are the features that transformers' own would read
        tokens = transformers.AutoModel.from_pretrained(name).eval()(images).last_hidden_state[0]
        return {"features": torch.cat([tokens[0], tokens[1:].mean(0)])[::EVERY].tolist()}
    if "siglip" in name:
        found = transformers.AutoModel.from_pretrained(name).eval().vision_model(images, interpolate_pos_encoding=True)
        embedding = torch.nn.functional.normalize(found.pooler_output)[0]
        return {"features": torch.cat([embedding, found.last_hidden_state[0].mean(0)])[::EVERY].tolist()}
    options = {"interpolate_pos_encoding": True} if "vit" in name else {}
    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    return {"logits": model(images, **options).logits[0, ::EVERY].tolist()}


def _text_outputs():
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(TEXT_MODEL).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)(TEXTS, padding="max_length", truncation=True)
    rows = torch.nn.functional.normalize(model.text_model(torch.tensor(tokens["input_ids"])).pooler_output)
    logit = [model.logit_scale.exp().item(), model.logit_bias.item()]
    return {"tokens": tokens["input_ids"], "embeddings": rows[:, ::EVERY].tolist(), "scale_and_bias": logit}


def _write(path, stored):
    lines = (f'"{name}":{json.dumps(each, separators=(",", ":"))}' for name, each in stored.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _timm_model(name, width):
    import timm
    from torch import nn

    channels = [width << stage for stage in range(4)]
    model = timm.create_model(name, num_classes=CLASSES, channels=channels, stem_width=width // 2)
    if isinstance(model.conv1, nn.Conv2d):  # the plain stem has 64 channels whatever is asked for
        model.conv1, model.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        for reader in (model.layer1[0].conv1, model.layer1[0].downsample[0]):
            reader.weight = nn.Parameter(reader.weight[:, :width].clone())
    return model, {"architecture": name, "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}


def main():
    import safetensors.numpy
    import torch
    import transformers

    def shapes_of(tensors):
        return {name: list(tensor.shape) for name, tensor in tensors.items() if tensor.shape}

    images = torch.tensor((pixels() / 255 - 0.5) / 0.25, dtype=torch.float32).permute(0, 3, 1, 2)
    stored = {}
    for name, width in TIMM_WIDTHS.items():
        model, config = _timm_model(name, width)
        shapes = shapes_of(model.state_dict())
        model.load_state_dict({key: torch.tensor(value) for key, value in seeded(shapes).items()})
        stored[name] = {"config": config, "shapes": shapes, "logits": model.eval()(images).tolist()}
    for name, settings in TRANSFORMERS.items():
        kind = getattr(transformers, name)
        with tempfile.TemporaryDirectory() as folder:  # the files' names for tensors are not always the modules'
            kind(kind.config_class(**settings, num_labels=CLASSES)).save_pretrained(folder)
            shapes = shapes_of(safetensors.numpy.load_file(f"{folder}/model.safetensors"))
            safetensors.numpy.save_file(seeded(shapes), f"{folder}/model.safetensors", {"format": "pt"})
            config = json.loads(Path(folder, "config.json").read_text())
            options = {"interpolate_pos_encoding": True} if name.startswith(("ViT", "Siglip")) else {}
            logits = kind.from_pretrained(folder).eval()(images, **options).logits
        stored[config["model_type"]] = {"config": config, "shapes": shapes, "logits": logits.tolist()}
    _write(STORED, stored)
    _write(TEXT_OUTPUTS, _text_outputs())
    _write(
        PUBLISHED,
        {name: {size: _published_outputs(name, size) for size in sizes} for name, sizes in PUBLISHED_SIZES.items()},
    )


if __name__ == "__main__":
    main()
