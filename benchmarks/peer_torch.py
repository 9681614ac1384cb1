"""The same network in PyTorch, channels-last with the fused optimiser."""

import argparse
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from resnet.config.model import ModelSpec
from resnet.model.architectures import forward
from resnet.parts.layers import Layers


class Network(nn.Module, Layers):
    """Makes each layer when the first pass reaches it."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.parts = nn.ModuleDict()

    def forward(self, images: Any) -> Any:
        return forward(self.spec, self, images)[1]

    def _part(self, name: str, kind: Any, *arguments: Any, **options: Any) -> Any:
        name = name.replace(".", "_")
        if name not in self.parts:
            self.parts[name] = kind(*arguments, **options)
        return self.parts[name]

    def conv(self, name: str, x: Any, filters: int, size: int, stride: int = 1) -> Any:
        return self._part(name, nn.Conv2d, x.shape[1], filters, size, stride, size // 2, bias=False)(x)

    def norm(self, name: str, x: Any) -> Any:
        return self._part(name, nn.BatchNorm2d, x.shape[1], momentum=0.003)(x)

    def relu(self, x: Any) -> Any:
        return x.relu_()

    def add(self, shortcut: Any, branch: Any) -> Any:
        return branch.add_(shortcut)

    def max_pool(self, x: Any) -> Any:
        return nn.functional.max_pool2d(x, 3, 2, 1)

    def mean(self, x: Any) -> Any:
        return x.mean((2, 3))

    def dense(self, name: str, x: Any, units: int) -> Any:
        return self._part(name, nn.Linear, x.shape[-1], units)(x)

    def grouped_conv(self, name: str, x: Any, filters: int, size: int, stride: int, groups: int) -> Any:
        return self._part(name, nn.Conv2d, x.shape[1], filters, size, stride, size // 2, groups=groups, bias=False)(x)

    # A transformer's layers are the ops that timm's has.
    def patches(self, name: str, x: Any, filters: int, size: int) -> Any:
        return self._part(name, nn.Conv2d, 3, filters, size, size)(x)

    def sides(self, x: Any) -> tuple[int, int]:
        return x.shape[2], x.shape[3]

    def tokens(self, name: str, x: Any, grid: int) -> Any:
        first = self._part(f"{name}/class", nn.Embedding, 1, x.shape[1]).weight.expand(len(x), 1, -1)
        x = torch.cat([first, x.flatten(2).transpose(1, 2)], 1)
        return x + self._part(name, nn.Embedding, *x.shape[1:]).weight

    def layer_norm(self, name: str, x: Any, epsilon: float = 1e-6) -> Any:
        return self._part(name, nn.LayerNorm, x.shape[-1], epsilon)(x)

    def attention(self, x: Any, heads: int) -> Any:
        query, key, value = x.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        return nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)

    def gelu(self, x: Any) -> Any:
        return nn.functional.gelu(x)

    def scale(self, name: str, x: Any) -> Any:
        return x * self._part(name, nn.Embedding, 1, x.shape[-1]).weight

    def token_map(self, x: Any, height: int, width: int, summary: Any = None) -> Any:
        """Already pooled, which is all that a linear head needs."""
        first, others = (x[:, 0], x[:, 1:]) if summary is None else (summary, x)
        return torch.cat([first, others.mean(1)], 1)[..., None, None]


def make_network(spec: ModelSpec) -> Any:
    model: Any = Network(spec)
    with torch.no_grad():
        model(torch.zeros(2, 3, *spec.shape))
    return model.to(memory_format=torch.channels_last)


def make_optimizer(model: Any) -> Any:
    return torch.optim.SGD(model.parameters(), 0.001, 0.9, weight_decay=1e-4, fused=True)


def make_batch(spec: ModelSpec, size: int) -> tuple[Any, Any]:
    images = (torch.rand(size, 3, spec.image_size, spec.image_size) * 2 - 1).to(memory_format=torch.channels_last)
    return images, (torch.rand(size, spec.class_num) < 0.001).float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"batch_size": 16, "max_iter": 4, "resnet_size": 101, "width": 64, "image_size": 224, "class_num": 11166}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--ddp", nargs=3, metavar=("RANK", "RANKS", "RENDEZVOUS_FILE"))
    parser.add_argument("--compression", choices=("none", "fp16"), default="none")
    parser.add_argument("--bucket_mb", type=float, default=25)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    flags = parser.parse_args()
    spec = ModelSpec(depth=flags.resnet_size, width=flags.width, image_size=flags.image_size, class_num=flags.class_num)
    model = make_network(spec)
    if flags.ddp:
        rank, ranks, rendezvous = flags.ddp
        torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=int(rank), world_size=int(ranks))
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=flags.bucket_mb)
        if flags.compression == "fp16":
            model.register_comm_hook(None, fp16_compress_hook)
    optimizer = make_optimizer(model)
    model = torch.compile(model) if flags.compile else model
    images, labels = make_batch(spec, flags.batch_size)
    for step in range(1, flags.max_iter + 1):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=flags.precision == "bfloat16"):
            loss = nn.functional.binary_cross_entropy_with_logits(model(images), labels)
        loss.backward()
        optimizer.step()
        print(f"step {step}/{flags.max_iter} loss {loss.item()}", flush=True)


if __name__ == "__main__":
    main()
