"""A classifier that resnet-horovod exported: timm's backbone, with the head, thresholds and preprocessing around it.

It needs only torch and timm, and the files beside it. README.md shows its use.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

MIRRORS: dict[str, list[list[int]]] = {"none": [[]], "horizontal": [[], [3]], "both": [[], [3], [2], [2, 3]]}


class Classifier(torch.nn.Module):
    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        super().__init__()
        self.about = json.loads(Path(folder, "resnet.json").read_text())
        self.class_names = self.about["class_names"]
        self.backbones = torch.nn.ModuleList()
        for place, epsilon in zip((Path(folder), Path(folder, "second")), self.about["epsilons"], strict=False):
            self.backbones.append(timm.create_model(f"local-dir:{place}", pretrained=True))
            for module in self.backbones[-1].modules():
                if epsilon and isinstance(module, torch.nn.LayerNorm):
                    module.eps = epsilon
        self.weights = torch.nn.ParameterDict(load_file(Path(folder, "head.safetensors")))
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        """From a batch that `transform` made, to logits."""
        return self._with_answer_odds(self._features_and_logits(images)[1])

    def transform(self, picture: Image.Image | np.ndarray) -> Tensor:
        """From a picture of any size to normalised [3, height, width]."""
        return self._view(_planes(picture), self.about["size"])

    @torch.no_grad()
    def predict(self, picture: Image.Image | np.ndarray) -> dict[str, Tensor]:
        """Score one picture as `resnet predict` does. Each result has a batch of one."""
        planes, about, device = _planes(picture), self.about, next(self.parameters()).device
        views, (height, width) = [self._view(planes, about["size"])], planes.shape[1:]
        # A model that knows pictures of one shape also tries one of the other shape on either side.
        if {"squash-landscape": height / width, "squash-portrait": width / height}.get(about["view"], 0) >= 1.1:
            views += [self._view(planes, about["size"][::-1]).rot90(turns, (1, 2)) for turns in (1, -1)]
        features, logits = self._features_and_logits(torch.stack(views).to(device))
        logits[1:] -= 0.5
        features, logits = features[:1], self._with_answer_odds(logits.amax(0, keepdim=True))
        is_softmax = about["activation"] == "softmax"
        scores = logits.double().softmax(1) if is_softmax else logits.double().sigmoid()
        result = {"scores": scores.float(), "logits": logits, "features": features}
        if about["thresholds"]:
            result["decisions"] = scores >= scores.new_tensor(about["thresholds"])
        else:
            result["decisions"] = scores >= (scores.amax(1, keepdim=True) if is_softmax else 0.5)
        if about["flags_unfamiliar"]:
            centred = functional.normalize(features * self.weights["unfamiliar/scale/gamma"])
            centred = centred + self.weights["unfamiliar/centre/bias"]
            squares = torch.cat([centred, self._dense("unfamiliar/directions", centred)], 1) ** 2
            result["unfamiliar_score"] = self._dense("unfamiliar/distance", squares)[:, 0]
            result["unfamiliar"] = result["unfamiliar_score"] > 1
        return result

    def _features_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        mirrors = MIRRORS[self.about["eval_flips"]]
        images = torch.cat([images.flip(axes) for axes in mirrors])
        first, *others = self.backbones
        maps = _feature_map(first, images)
        for second in others:
            (mean, std), (own_mean, own_std) = (_colours(each, images.device) for each in (first, second))
            more = _feature_map(second, (images * std + mean - own_mean) / own_std).mean(1, keepdim=True)
            maps = torch.cat([maps, more.expand(-1, maps.shape[1], -1)], 2)
        features, logits = (each.unflatten(0, (len(mirrors), -1)).mean(0) for each in (maps.mean(1), self._head(maps)))
        return features, logits

    def _head(self, maps: Tensor) -> Tensor:
        head, weights = self.about["head"], self.weights
        if head in ("linear", "max"):
            return self._dense("logits/dense", maps.mean(1) if head == "linear" else maps.amax(1))
        if head == "csra":
            scores = maps @ functional.normalize(weights["logits/dense/kernel"], dim=0)
            return scores.mean(1) + 0.1 * (scores.softmax(1) * scores).sum(1) + weights["logits/dense/bias"]
        # The kernel head has random projections of the pooled features, and the products of some pairs of those.
        x = torch.cat([maps.mean(1), maps.amax(1)], 1) + weights["logits/standardise/bias"]
        x = functional.layer_norm(x * weights["logits/standardise/gamma"], x.shape[1:], eps=1e-6)
        x = (x * weights["logits/unit_norm/gamma"] + weights["logits/unit_norm/beta"]) / x.shape[1]
        if "logits/prototypes/kernel" in weights:  # This is a Gaussian kernel.
            return self._dense("logits/dense", self._dense("logits/prototypes", x).exp())
        count = sum(name.startswith("logits/prototypes/") for name in weights) // 2
        blocks = [self._dense(f"logits/prototypes/{number}", x) for number in range(count)]
        products = [blocks[one] * blocks[other] for one, other in self.about["pairs"]]
        return self._dense("logits/dense", 0.01 * torch.cat(blocks + products, 1))

    def _dense(self, name: str, x: Tensor) -> Tensor:
        return x @ self.weights[f"{name}/kernel"] + self.weights[f"{name}/bias"]

    def _with_answer_odds(self, logits: Tensor) -> Tensor:
        """Afterwards the sigmoids of a question's answers sum to 1."""
        odds = logits.clone()
        for classes in self.about["questions"].values() if self.about["activation"] == "sigmoid" else ():
            rivals = logits[:, None, classes] - 1e9 * torch.eye(len(classes), device=logits.device)
            odds[:, classes] -= rivals.logsumexp(2)
        return odds

    def _view(self, planes: Tensor, shape: list[int]) -> Tensor:
        about, sides, whole = self.about, np.array(planes.shape[1:], np.float32), np.array(shape, np.float32)
        cut, size = sides * about["eval_crop"] if about["view"] == "squash-crop" else sides, whole
        if about["view"] == "crop":
            cut = (sides * (whole.min() / whole)).min() * (whole / whole.min() * about["eval_crop"])
        elif about["view"] == "pad":
            size = sides * (whole / sides).min()
        cut, size = cut.round().clip(1, sides).astype(int), size.round().clip(1, whole).astype(int)
        is_plain = about["interpolation"] == "bilinear"  # That filter first averages blocks of pixels.
        ratio = max(each for each in (1, 2, 4, 8) if each == 1 or (is_plain and each <= (cut // size).min()))
        cut = cut // ratio * ratio
        top, left = (sides.astype(int) - cut) // 2
        x = functional.avg_pool2d(planes[None, :, top : top + cut[0], left : left + cut[1]].float(), ratio)
        if is_plain:
            x = functional.interpolate(x, size.tolist(), mode="bilinear")
        else:
            for length in size.tolist():
                x = _with_rows(x, length, about["interpolation"] == "bicubic").transpose(2, 3)
        (rows, columns), (mean, std) = (shape - size).tolist(), _colours(self.backbones[0], x.device)
        x = functional.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2), value=128)
        return ((x[0].clamp(0, 255) + 0.5).floor() / 255 - mean) / std


def _planes(picture: Image.Image | np.ndarray) -> Tensor:
    """Take an array of uint8 [height, width, 3], or an 8-bit image. Transparent pixels become white."""
    if isinstance(picture, Image.Image):
        upright = ImageOps.exif_transpose(picture).convert("RGBA")
        picture = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)


def _with_rows(x: Tensor, count: int, is_cubic: bool) -> Tensor:
    """Resize with antialiasing. `interpolate` sums in another order, and so rounds some pixels otherwise."""
    step = 1 / (torch.tensor(float(count)) / x.shape[2])
    width, centres = step.clamp(min=1), (torch.arange(count) + 0.5) * step
    reach = width * (2 if is_cubic else 1)
    rows = (centres - reach - 0.5).ceil() + torch.arange(2 * int(reach.ceil()) + 1)[:, None]
    far = ((rows + 0.5 - centres) * (1 / width)).abs().clamp(max=2)
    cubic = torch.where(far >= 1, ((2.5 - 0.5 * far) * far - 4) * far + 2, (1.5 * far - 2.5) * far * far + 1)
    weights = (cubic if is_cubic else (1 - far).clamp(min=0)) * ((rows >= 0) & (rows < x.shape[2]))
    taps = zip(rows.clamp(0, x.shape[2] - 1).long(), weights * (1 / sum(weights)), strict=True)
    return sum((x[:, :, row] * weight[:, None] for row, weight in taps), torch.zeros(()))


def _colours(backbone: Any, device: torch.device) -> list[Tensor]:
    return [torch.tensor(backbone.pretrained_cfg[key], device=device)[:, None, None] for key in ("mean", "std")]


def _feature_map(backbone: Any, images: Tensor) -> Tensor:
    """Return [batch, positions, channels]. In a transformer, each position has the picture's summary and its token."""
    x = backbone.forward_features(images)
    if x.ndim == 4:
        return x.flatten(2).transpose(1, 2)
    summary, tokens = (functional.normalize(backbone.attn_pool(x)), x) if backbone.attn_pool else (x[:, 0], x[:, 1:])
    return torch.cat([summary[:, None].expand_as(tokens), tokens], 2)
