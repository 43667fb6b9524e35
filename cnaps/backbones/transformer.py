"""What all vision transformers have in common: blocks in four stages, and tokens that lie on a grid."""

import math
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from cnaps.backbones.base import Backbone, averaged_to, norm_names
from episodes.preprocessing import Preprocessing

STAGES = 4


class StagedTransformer(Backbone):
    """A frozen transformer as four stages of equal depth, with FiLM on their layer norms.

    A family supplies `tokens` and, unless its features are the first token, `pool`. Activations are tokens
    [N, T, C]. The final norm belongs to the last stage.

    Args:
        blocks: The name of the list of blocks in `net`.
        final_norm: The name of the norm after them.
        patch: The side of a patch, in pixels.
        channels: C, which is also the features' width unless `width` is given.
    """

    net: Any
    tap_stages = (1, 2, 3)

    _builds_net = True

    prefix_tokens = 1
    """How many tokens come before the patches: the class token, then any registers."""

    def __init__(
        self,
        net: Any,
        preprocessing: Preprocessing,
        blocks: str,
        final_norm: str,
        patch: int,
        channels: int,
        width: int | None = None,
    ) -> None:
        self.blocks_name, self.final_norm_name, self.patch = blocks, final_norm, patch
        super().__init__(net, width or channels, preprocessing)
        self.map_widths = (channels,) * (STAGES + 1)

    def tokens(self, images: Tensor) -> Tensor:
        """Images [N, 3, S, S] as the first block's input [N, T, C]."""
        raise NotImplementedError

    def run_block(self, block: nn.Module, tokens: Tensor) -> Tensor:
        return block(tokens)

    def block_names(self, stage: int) -> list[str]:
        depth = len(self.net.get_submodule(self.blocks_name))
        indices = range(stage * depth // STAGES, (stage + 1) * depth // STAGES)
        return [f"{self.blocks_name}.{index}" for index in indices]

    def find_film_layers(self) -> list[list[str]]:
        parts = [self.block_names(stage) for stage in range(STAGES)]
        parts[-1].append(self.final_norm_name)
        return [
            [norm for name in names for norm in norm_names(self.net.get_submodule(name), name)]
            for names in parts
        ]

    def stem(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        if height != width or height < self.patch:
            raise ValueError(
                f"this backbone takes square images of at least {self.patch} pixels, not {height}×{width}"
            )
        return self.tokens(images)

    def stage(self, index: int, activations: Tensor) -> Tensor:
        for name in self.block_names(index):
            activations = self.run_block(self.net.get_submodule(name), activations)
        if index < STAGES - 1:
            return activations
        return self.net.get_submodule(self.final_norm_name)(activations)

    def pool(self, activations: Tensor) -> Tensor:
        return activations[:, 0]

    def as_map(self, activations: Tensor) -> Tensor:
        return self._on_grid(_normalised(activations[:, self.prefix_tokens :]))

    def positions(self, activations: Tensor) -> Tensor:
        return self._on_grid(activations[:, self.prefix_tokens :])

    def _on_grid(self, patches: Tensor) -> Tensor:
        count, channels = map(int, patches.shape[1:])  # plain numbers, also while they are traced
        return patches.view(-1, rows := self.rows(count), count // rows, channels).permute(0, 3, 1, 2)

    def rows(self, patches: int) -> int:
        """The height of a map with this many patches."""
        return math.isqrt(patches)

    @property
    def has_class_token(self) -> bool:  # type: ignore[override]
        return self.prefix_tokens > 0

    def class_token(self, activations: Tensor) -> Tensor | None:
        return _normalised(activations[:, 0]) if self.has_class_token else None

    def shrink(self, images: Tensor) -> Tensor:
        return averaged_to(images, 4 * self.patch)


def _normalised(tokens: Tensor) -> Tensor:
    """A few tokens have huge values, which would dominate an average."""
    return F.layer_norm(tokens, [int(tokens.shape[-1])])
