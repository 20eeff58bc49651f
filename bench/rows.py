"""The layer shapes that are timed."""

from dataclasses import dataclass

import torch
from torch import nn

# Each layer and the basis family whose target and summary it counts toward.
FAMILIES = {
    "bspline": "bspline",
    "rbf": "rbf",
    "fastkan": "rbf",
    "rswaf": "rswaf",
    "fasterkan": "rswaf",
}
DTYPE_NAMES = {torch.float64: "f64", torch.float16: "f16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class Row:
    layer: str
    batch: int
    inputs: int
    outputs: int
    grid_size: int = 5
    uniform: bool = True
    dtype: torch.dtype = torch.float32
    threads: int = 2
    tf32: bool = False
    degree: int = 3
    activation: type = nn.SiLU
    autocast: bool = False  # to bfloat16

    @property
    def family(self):
        return FAMILIES[self.layer]

    @property
    def bases(self):
        return self.grid_size + self.degree

    @property
    def name(self):
        """The label in the table, which is also what `-k` matches."""
        parts = [self.layer, f"{self.batch}x{self.inputs}to{self.outputs}", f"g{self.grid_size}"]
        if self.degree != 3:
            parts.append(f"degree{self.degree}")
        if self.activation is not nn.SiLU:
            parts.append(self.activation.__name__.lower())
        if not self.uniform:
            parts.append("knots")
        if self.dtype != torch.float32:
            parts.append(DTYPE_NAMES[self.dtype])
        if self.tf32:
            parts.append("tf32")
        if self.autocast:
            parts.append("autocast")
        if self.threads != 2:
            parts.append(f"{self.threads}thread")
        return "-".join(parts)


@dataclass(frozen=True)
class ConvolutionRow:
    """A cubic B-spline convolution with kernels 3 wide, on a grid of 5 cells."""

    batch: int
    inputs: int
    outputs: int
    size: tuple[int, ...]
    stride: int = 1
    padding: int = 1
    groups: int = 1
    shared: bool = False
    dtype: torch.dtype = torch.float32
    threads: int = 2
    tf32: bool = False
    autocast: bool = False
    family = "convolution"

    @property
    def name(self):
        parts = [f"conv{len(self.size)}d", f"{self.batch}x{self.inputs}to{self.outputs}"]
        parts.append("x".join(map(str, self.size)))
        marks = {
            "paper": self.shared,
            f"stride{self.stride}": self.stride > 1,
            "depthwise": self.groups > 1,
            DTYPE_NAMES.get(self.dtype): self.dtype != torch.float32,
            "tf32": self.tf32,
            "autocast": self.autocast,
        }
        return "-".join(parts + [mark for mark, applies in marks.items() if applies])


CPU_ROWS = [
    Row("bspline", 1, 64, 64),
    Row("bspline", 1, 3072, 256),
    Row("bspline", 3, 300, 300, grid_size=30),
    Row("bspline", 200, 3, 2),
    Row("bspline", 32, 64, 64),
    Row("bspline", 64, 3072, 256),
    Row("bspline", 512, 3072, 256),
    Row("bspline", 4096, 64, 128),
    Row("bspline", 4096, 256, 256),
    Row("bspline", 4096, 256, 256, grid_size=20),
    Row("bspline", 1024, 64, 64, grid_size=100),
    Row("bspline", 1000, 197, 197),
    Row("bspline", 333, 37, 53),
    Row("bspline", 100_000, 2, 5),
    Row("bspline", 4096, 64, 1),
    Row("bspline", 4096, 64, 128, uniform=False),
    Row("bspline", 4096, 64, 128, dtype=torch.float64),
    Row("bspline", 4096, 64, 128, dtype=torch.bfloat16),
    Row("bspline", 4096, 64, 128, degree=1),
    Row("bspline", 4096, 64, 128, degree=5),
    Row("bspline", 4096, 64, 128, activation=nn.GELU),
    Row("bspline", 40_960, 64, 128),
    Row("bspline", 32, 64, 64, threads=1),
    Row("bspline", 64, 3072, 256, threads=1),
    Row("bspline", 4096, 64, 128, threads=1),
    Row("bspline", 1000, 197, 197, threads=1),
    Row("rbf", 32, 64, 64),
    Row("rbf", 64, 3072, 256),
    Row("rbf", 4096, 64, 128),
    Row("fastkan", 1024, 256, 256),
    Row("rswaf", 32, 64, 64),
    Row("rswaf", 64, 3072, 256),
    Row("rswaf", 4096, 64, 128),
    Row("fasterkan", 1024, 256, 256),
    ConvolutionRow(64, 3, 15, (32, 32), padding=0, shared=True),
    ConvolutionRow(64, 15, 75, (15, 15), padding=0, shared=True),
    ConvolutionRow(64, 3, 5, (32, 32)),
    ConvolutionRow(1, 16, 16, (28, 28)),
    ConvolutionRow(32, 32, 64, (16, 16)),
    ConvolutionRow(16, 64, 128, (28, 28), stride=2),
    ConvolutionRow(16, 64, 64, (28, 28), groups=64),
    ConvolutionRow(4, 64, 64, (112, 112)),
    ConvolutionRow(32, 16, 32, (1000,)),
    ConvolutionRow(2, 8, 16, (24, 24, 24)),
]

GPU_ROWS = [
    Row("bspline", 32, 64, 64),
    Row("bspline", 64, 3072, 256),
    Row("bspline", 512, 3072, 256, dtype=torch.bfloat16),
    Row("bspline", 4096, 512, 512),
    Row("bspline", 65_536, 256, 256),
    Row("bspline", 65_536, 256, 256, uniform=False),
    Row("bspline", 65_536, 256, 256, tf32=True),
    Row("bspline", 65_536, 256, 256, dtype=torch.bfloat16),
    Row("bspline", 65_536, 256, 256, autocast=True),
    Row("bspline", 50_000, 197, 197),
    Row("bspline", 16_384, 256, 256, grid_size=20),
    Row("bspline", 8192, 1024, 1024, dtype=torch.float16),
    Row("bspline", 1_000_000, 2, 5),
    Row("rbf", 65_536, 64, 128, dtype=torch.bfloat16),
    Row("fastkan", 16_384, 256, 256),
    Row("rswaf", 65_536, 64, 128, tf32=True),
    ConvolutionRow(512, 15, 75, (15, 15), padding=0, shared=True),
    ConvolutionRow(32, 64, 64, (56, 56), tf32=True),
    ConvolutionRow(32, 64, 64, (112, 112), dtype=torch.bfloat16),
]
