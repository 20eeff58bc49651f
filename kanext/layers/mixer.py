"""Mixers: patches of an image, mixed in turn across positions and across channels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from kanext.layers.arguments import check_maximum, check_positive
from kanext.layers.linear import KANLinear
from kanext.layers.network import KAN
from kanext.layers.whole import WithGrids
from kanext.ops.checks import check_batch
from kanext.ops.sliding import Sizes, per_axis

CONVOLUTIONS: dict[int, Callable[..., nn.Module]] = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
MAX_DEPTH = 1024
Mixing = Callable[[int, int], nn.Module]  # (width, hidden width) -> a module from width to width


class MixerBlock(nn.Module):
    """Works on (tokens, batch, channels).

    With the tokens first, all their columns form one strided matrix that the kernels read in place.
    """

    def __init__(
        self, tokens: int, channels: int, token_hidden: int, channel_hidden: int, mixing: Mixing
    ) -> None:
        super().__init__()
        self.token_norm, self.token_mixing = nn.LayerNorm(channels), mixing(tokens, token_hidden)
        self.channel_norm = nn.LayerNorm(channels)
        self.channel_mixing = mixing(channels, channel_hidden)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.token_mixing(self.token_norm(x).flatten(1).T).T.unflatten(1, x.shape[1:])
        y: Tensor = x + self.channel_mixing(self.channel_norm(x))
        return y


class MixerBody(nn.Module):
    """Patch embedding, blocks, layer norm and the mean over tokens: images to (batch, channels)."""

    def __init__(
        self,
        input_shape: Sequence[int],
        patch_size: Sizes,
        channels: int,
        depth: int,
        token_hidden: int,
        channel_hidden: int,
        mixing: Mixing,
    ) -> None:
        super().__init__()
        check_positive(
            channels=channels, depth=depth, token_hidden=token_hidden, channel_hidden=channel_hidden
        )
        check_maximum("depth", depth, MAX_DEPTH)
        in_channels, *size = self.input_shape = image_shape(input_shape)
        patch = per_axis("patch_size", patch_size, len(size))
        if any(n % p for n, p in zip(size, patch, strict=True)):
            common = math.gcd(*size)
            fitting = [p for p in range(1, common + 1) if common % p == 0]
            larger = tuple(-(-n // p) * p for n, p in zip(size, patch, strict=True))
            raise ValueError(
                f"patches of {patch} do not divide images of {tuple(size)}: choose a patch_size "
                f"from {fitting}, or a multiple of the patch as the size, such as {larger}"
            )
        tokens = math.prod(size) // math.prod(patch)
        self.embedding = CONVOLUTIONS[len(size)](in_channels, channels, patch, patch)
        sizes = tokens, channels, token_hidden, channel_hidden
        self.blocks = nn.Sequential(*(MixerBlock(*sizes, mixing) for _ in range(depth)))
        self.norm = nn.LayerNorm(channels)

    def forward(self, x: Tensor) -> Tensor:
        check_batch(x, self.input_shape)
        tokens = self.embedding(x).flatten(2).permute(2, 0, 1).contiguous()
        features: Tensor = self.norm(self.blocks(tokens)).mean(0)
        return features


class KANMixer(WithGrids):
    """A mixer whose token mixing, channel mixing and head are KAN layers.

    It maps (batch, *input_shape), such as (batch, 3, 32, 32), to (batch, num_classes). Each of the
    `depth` blocks adds to its input two KAN layers across tokens, then two across channels, each
    after a layer norm. Further keywords, such as `basis` and `grid_size`, go to every `KANLinear`.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        patch_size: Sizes = 4,
        channels: int = 64,
        depth: int = 2,
        token_hidden: int = 32,
        channel_hidden: int = 128,
        *,
        device: Any = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        options |= {"device": device, "dtype": dtype}

        def mixing(width: int, hidden: int) -> nn.Module:
            return KAN([width, hidden, width], **options)

        sizes = patch_size, channels, depth, token_hidden, channel_hidden
        self.body = MixerBody(input_shape, *sizes, mixing)
        self.head = KANLinear(channels, num_classes, **options)
        self.to(device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.body(x))
        return logits


def image_shape(input_shape: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(input_shape, Sequence) or len(input_shape) - 1 not in CONVOLUTIONS:
        raise ValueError(
            "input_shape must be the channels and one to three sizes, such as (3, 32, 32) or "
            f"(1, 100), not {input_shape}"
        )
    return per_axis("input_shape", input_shape, len(input_shape))
