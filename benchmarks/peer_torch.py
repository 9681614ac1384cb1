"""The same network in PyTorch, channels-last with the fused optimiser.

usage: peer_torch.py BATCH STEPS [RANK RANKS RENDEZVOUS_FILE]    (the last three for DistributedDataParallel)
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from resnet.config.model import ModelSpec
from resnet.model.architectures import Layers, forward

SPEC = ModelSpec(class_num=11166)


class Network(nn.Module, Layers):
    """Makes each layer when the first pass reaches it."""

    def __init__(self) -> None:
        super().__init__()
        self.parts = nn.ModuleDict()

    def forward(self, images: Any) -> Any:
        return forward(SPEC, self, images)[1]

    def _part(self, name: str, kind: Any, *arguments: Any, **options: Any) -> Any:
        if name not in self.parts:
            self.parts[name] = kind(*arguments, **options)
        return self.parts[name]

    def conv(self, name: str, x: Any, filters: int, size: int, stride: int = 1) -> Any:
        return self._part(name, nn.Conv2d, x.shape[1], filters, size, stride, size // 2, bias=False)(x)

    def norm(self, name: str, x: Any) -> Any:
        return self._part(name, nn.BatchNorm2d, x.shape[1], momentum=0.003)(x)

    def relu(self, x: Any) -> Any:
        return x.relu_()

    def add(self, a: Any, b: Any) -> Any:
        return b.add_(a)

    def max_pool(self, x: Any) -> Any:
        return nn.functional.max_pool2d(x, 3, 2, 1)

    def mean(self, x: Any) -> Any:
        return x.mean((2, 3))

    def dense(self, name: str, x: Any, units: int) -> Any:
        return self._part(name, nn.Linear, x.shape[1], units)(x)


def main(batch: int, steps: int, distributed: Sequence[str]) -> None:
    model: Any = Network()
    with torch.no_grad():
        model(torch.zeros(2, 3, 32, 32))
    model = model.to(memory_format=torch.channels_last)
    if distributed:
        rank, ranks, rendezvous = distributed
        torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=int(rank), world_size=int(ranks))
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, 0.9, weight_decay=1e-4, fused=True)
    images = (torch.rand(batch, 3, SPEC.image_size, SPEC.image_size) * 2 - 1).to(memory_format=torch.channels_last)
    labels = (torch.rand(batch, SPEC.class_num) < 0.001).float()
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(model(images), labels)
        loss.backward()
        optimizer.step()
        print(f"step {step}/{steps} loss {loss.item()}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
