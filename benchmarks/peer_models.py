"""The plain scripts of everything.py that run a network. usage, in an input's folder: peer_models.py JOB LABELS.csv

Each job imports only what it needs, as a script of its own would.
"""

import csv
import importlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from everything_calls import EXPLAINED, print_times
from PIL import Image
from torchvision import transforms

GIVEN, NAMES = json.loads(Path("input.json").read_text()), Path("names.txt").read_text().split()
SIZE, BATCH, CORES = GIVEN["size"], GIVEN["batch"], len(os.sched_getaffinity(0))
WIDTH, SUSPECTS, TOP_K = 8, 500, 5
_TO_TENSOR = (
    transforms.ToTensor(),
    transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
)
_BICUBIC = transforms.InterpolationMode.BICUBIC
VIEW = transforms.Compose([transforms.Resize((SIZE, SIZE), _BICUBIC), *_TO_TENSOR])
_CROP = transforms.RandomResizedCrop(SIZE, interpolation=_BICUBIC)
AUGMENT = transforms.Compose([_CROP, transforms.RandomHorizontalFlip(), *_TO_TENSOR])


class Table:
    def __init__(self, labels: str, view: Callable[[Image.Image], Any] = VIEW) -> None:
        with Path(labels).open(newline="") as file:
            _, *rows = csv.reader(file)
        numbers = {name: number for number, name in enumerate(NAMES)}
        self.paths = [f"pictures/{name}" for name, _ in rows]
        self.classes, self.view = [[numbers[tag] for tag in tags.split()] for _, tags in rows], view

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple[Any, int]:
        return self.view(Image.open(self.paths[row]).convert("RGB")), row

    def batches(self, shuffle: bool = False) -> Iterator[tuple[Any, Any]]:
        workers = CORES if CORES > 1 and len(self) > BATCH else 0
        for images, rows in torch.utils.data.DataLoader(self, BATCH, shuffle, num_workers=workers):
            yield images.to(memory_format=torch.channels_last), rows

    def labels(self, rows: Sequence[int] | None = None) -> np.ndarray:
        chosen = self.classes if rows is None else [self.classes[row] for row in rows]
        labels = np.zeros((len(chosen), len(NAMES)), np.float32)
        for row, classes in zip(labels, chosen, strict=True):
            row[classes] = 1
        return labels


def network(pretrained: bool = False) -> Any:
    if not GIVEN["small"]:
        model = timm.create_model("resnet18.a1_in1k", pretrained=pretrained, num_classes=len(NAMES))
    else:
        model = timm.create_model("resnet18", num_classes=len(NAMES), channels=[WIDTH << n for n in range(4)])
        # timm's stem has 64 channels at any width, and ours has WIDTH.
        model.conv1, model.bn1 = torch.nn.Conv2d(3, WIDTH, 7, 2, 3, bias=False), torch.nn.BatchNorm2d(WIDTH)
        model.layer1[0] = timm.models.resnet.BasicBlock(WIDTH, WIDTH)
    return model.to(memory_format=torch.channels_last)


def load() -> Any:
    model = network()
    model.load_state_dict(torch.load("plain.pt"))
    return model.eval()


def scores_of(model: Any, table: Table) -> np.ndarray:
    with torch.inference_mode():
        return torch.cat([model(images).sigmoid() for images, _ in table.batches()]).numpy()


def features_of(model: Any, table: Table) -> np.ndarray:
    with torch.inference_mode():
        return torch.cat([model.forward_features(images).mean((2, 3)) for images, _ in table.batches()]).numpy()


def best_of(model: Any, table: Table) -> list[list[tuple[str, float]]]:
    found = []
    with torch.inference_mode():
        for images, _ in table.batches():
            scores, classes = model(images).sigmoid().topk(min(TOP_K, len(NAMES)))
            for own, values in zip(classes.tolist(), scores.tolist(), strict=True):
                found.append([(NAMES[index], value) for index, value in zip(own, values, strict=True)])
    return found


def heat_of(model: Any, path: str) -> tuple[Image.Image, np.ndarray]:
    """Grad-CAM of the best class, at the picture's size."""
    image = Image.open(path).convert("RGB")
    with torch.no_grad():
        maps = model.forward_features(VIEW(image)[None])
    [gradient] = torch.autograd.grad(model.forward_head(maps.requires_grad_()).max(), maps)
    grid = (maps.detach() * gradient.mean((2, 3), keepdim=True)).sum(1, keepdim=True)
    heat = torch.nn.functional.interpolate(grid, image.size[::-1], mode="bicubic")[0, 0].relu_()
    return image, heat.div_(heat.max() + 1e-9).numpy()


def measured(labels: np.ndarray, scores: np.ndarray) -> Any:
    """AP, AUC and the threshold of the best F1, for each class that has positives."""
    import pandas as pd
    from sklearn import metrics

    rows = []
    for index in np.flatnonzero(labels.any(axis=0)):
        truth, own = labels[:, index], scores[:, index]
        precision, recall, cuts = metrics.precision_recall_curve(truth, own)
        f1 = (2 * precision * recall / (precision + recall + 1e-9))[:-1]
        area = np.nan if truth.all() else metrics.roc_auc_score(truth, own)
        rows.append((NAMES[index], -np.diff(recall) @ precision[:-1], area, f1.max(), cuts[f1.argmax()]))
    return pd.DataFrame(rows, columns=["name", "AP", "AUC", "f1", "threshold"])


def train(labels: str) -> None:
    model, table = network(pretrained=True).train(), Table(labels, AUGMENT)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for images, rows in table.batches(shuffle=True):
        optimizer.zero_grad()
        truth = torch.from_numpy(table.labels(rows.tolist()))
        torch.nn.functional.binary_cross_entropy_with_logits(model(images), truth).backward()
        optimizer.step()
    torch.save(model.state_dict(), "plain.pt")
    torch.save(optimizer.state_dict(), "plain-optimizer.pt")


def fit(labels: str) -> None:
    import joblib
    from sklearn.linear_model import RidgeCV
    from sklearn.model_selection import train_test_split

    model, table = load() if GIVEN["small"] else network(pretrained=True).eval(), Table(labels)
    known, held, truth, held_truth = train_test_split(features_of(model, table), table.labels(), test_size=0.1)
    head = RidgeCV(np.logspace(-2, 3, 6)).fit(known, truth)
    measured(held_truth, head.predict(held)).to_csv("plain-fit.csv")
    joblib.dump(head, "plain-head.joblib")


def evaluate(labels: str) -> None:
    table = Table(labels)
    measured(table.labels(), scores_of(load(), table)).to_csv("plain-classes.csv")


def predict(labels: str) -> None:
    table = Table(labels)
    with Path("plain.csv").open("w", newline="") as file:
        pairs = zip(table.paths, best_of(load(), table), strict=True)
        csv.writer(file).writerows((path, *label) for path, best in pairs for label in best)


def features(labels: str) -> None:
    np.save("plain.npy", features_of(load(), Table(labels)))


def explain(labels: str) -> None:
    from matplotlib import colormaps

    model = load()
    for number, path in enumerate(Table(labels).paths[:EXPLAINED]):
        image, heat = heat_of(model, path)
        image.thumbnail((320, 320))
        colours = colormaps["inferno"](np.asarray(Image.fromarray(heat).resize(image.size)), bytes=True)
        Image.blend(image, Image.fromarray(colours[..., :3]), 0.5).save(f"plain-{number}.png")


def write_onnx(model: Any) -> None:
    torch.onnx.export(model, (torch.zeros(1, 3, SIZE, SIZE),), "plain.onnx", dynamo=False)


def export(_: str) -> None:
    write_onnx(load())


def thumbnails(paths: Sequence[str]) -> str:
    import base64
    import io

    tags = []
    for path in paths:
        with Image.open(path) as image:
            image.thumbnail((320, 320))
            image.save(file := io.BytesIO(), "JPEG")
        tags.append(f'<img src="data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}">')
    return "".join(tags)


def report(labels: str) -> None:
    """The table of classes, precision-recall curves, a reliability plot, and the worst mistakes."""
    from matplotlib.figure import Figure
    from sklearn.calibration import calibration_curve
    from sklearn.metrics import precision_recall_curve

    table = Table(labels)
    truth, scores = table.labels(), scores_of(load(), table)
    curves, reliability = (figure := Figure()).subplots(2)
    for index in np.argsort(-truth.sum(axis=0))[:24]:
        curves.plot(*precision_recall_curve(truth[:, index], scores[:, index])[1::-1])
    reliability.plot(*calibration_curve(truth.ravel(), scores.ravel(), n_bins=10))
    figure.savefig("plain-report.svg")
    worst = [table.paths[row] for row in np.argsort(-np.abs(scores - truth).max(axis=1))[:48]]
    Path("plain-report.html").write_text(measured(truth, scores).to_html() + thumbnails(worst))


def review(labels: str) -> None:
    from cleanlab.multilabel_classification.rank import get_label_quality_scores
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import cross_val_predict

    table = Table(labels)
    scores = cross_val_predict(Ridge(), features_of(load(), table), table.labels()).clip(0, 1)
    worst = np.argsort(get_label_quality_scores(table.classes, scores))[:SUSPECTS]
    Path("plain-review.html").write_text(thumbnails([table.paths[row] for row in worst]))


def zero_shot(labels: str) -> None:
    from transformers import AutoModel, AutoProcessor

    name = "google/siglip-base-patch16-224"
    model, processor = AutoModel.from_pretrained(name), AutoProcessor.from_pretrained(name)
    texts, image = [f"a photo of {each}." for each in NAMES], Image.open(Table(labels).paths[0])
    with torch.inference_mode():
        given = processor(text=texts, images=image, padding="max_length", return_tensors="pt")
        print(model(**given).logits_per_image.sigmoid())


def calls(labels: str, *chosen: str) -> None:
    for name in ("pandas", "sklearn.linear_model", "torch._dynamo", "onnx"):  # A notebook has imported these by now.
        importlib.import_module(name)
    model, table = load(), Table(labels)
    opened = Image.open(table.paths[0]).convert("RGB")
    fitting = np.array(opened.resize((SIZE, SIZE)))
    to_tensor = transforms.Compose(_TO_TENSOR)

    @torch.inference_mode()
    def score(model: Any, image: Any) -> np.ndarray:
        return model(image[None].to(memory_format=torch.channels_last)).sigmoid().numpy()

    score(model, to_tensor(fitting))
    peers: dict[str, Callable[[], object]] = {
        "load_model": lambda: score(load(), to_tensor(fitting)),
        "list_images": lambda: sorted(Path("pictures").rglob("*.jpg")),
        "Model.scores": lambda: scores_of(model, table),
        "Model.scores, Pillow image": lambda: score(model, VIEW(opened)),
        "Model.scores, array": lambda: score(model, to_tensor(fitting)),
        "Model.predict": lambda: best_of(model, table),
        "Model.features": lambda: features_of(model, table),
        "Model.explain": lambda: [heat_of(model, path) for path in table.paths[:EXPLAINED]],
        "Model.evaluate": lambda: measured(table.labels(), scores_of(model, table)),
        "Model.export": lambda: write_onnx(model),
        "resnet.fit": lambda: fit("labels.csv"),
        "resnet.train": lambda: train("labels.csv"),
    }
    print_times(peers, chosen)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
