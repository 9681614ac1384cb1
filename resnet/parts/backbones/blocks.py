"""The sizes of a ResNet's blocks, which both of our ResNets share."""

from dataclasses import dataclass

BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
    26: (2, 2, 2, 2),  # This is timm's ResNet-18 with bottlenecks.
}


@dataclass(frozen=True)
class Block:
    stage: int
    index: int
    filters: int
    bottleneck: bool

    @property
    def channels(self) -> int:
        return self.filters * (4 if self.bottleneck else 1)

    def convolutions(self, stride: int) -> list[tuple[int, int, int]]:
        """Filters, size and stride along the main branch."""
        if self.bottleneck:
            return [(self.filters, 1, 1), (self.filters, 3, stride), (self.channels, 1, 1)]
        return [(self.filters, 3, stride), (self.filters, 3, 1)]


def resnet_blocks(depth: int, width: int) -> list[Block]:
    return [
        Block(stage, index, width << stage, bottleneck=depth not in (18, 34))
        for stage, count in enumerate(BLOCKS[depth])
        for index in range(count)
    ]
