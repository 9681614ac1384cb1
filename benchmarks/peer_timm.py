"""Fine-tune a timm network with fused AdamW, or score with it, channels-last on a batch in memory."""

import argparse
from collections.abc import Callable
from typing import Any

import timm
import torch
from torch._inductor import config as inductor

CLASSES = 1000


def training_step(model: Any, images: Any, autocast: Any) -> Callable[[], object]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    labels = (torch.rand(len(images), CLASSES) < 0.01).float()

    def step() -> None:
        optimizer.zero_grad()
        with autocast:
            loss = torch.nn.functional.binary_cross_entropy_with_logits(model(images), labels)
        loss.backward()
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=("train", "scores"))
    parser.add_argument("network", help="timm's name for it")
    parser.add_argument("batch_size", type=int)
    parser.add_argument("steps", type=int)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    flags = parser.parse_args()
    size = {"img_size": 224} if flags.network.startswith("vit") else {}
    model = timm.create_model(flags.network, num_classes=CLASSES, **size).to(memory_format=torch.channels_last)
    images = torch.randn(flags.batch_size, 3, 224, 224).to(memory_format=torch.channels_last)
    is_training = flags.work == "train"
    model.train(is_training)
    torch.set_grad_enabled(is_training)
    inductor.freezing = not is_training  # folds batch norm and packs the weights
    model = torch.compile(model) if flags.compile else model
    autocast = torch.autocast("cpu", enabled=flags.precision == "bfloat16")
    step = training_step(model, images, autocast) if is_training else autocast(lambda: model(images).sigmoid())
    for number in range(1, flags.steps + 1):
        step()
        print(f"step {number}/{flags.steps} done", flush=True)


if __name__ == "__main__":
    main()
