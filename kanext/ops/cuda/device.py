"""One GPU: everything that the algorithms ask of the driver and of torch.cuda."""

import functools
from typing import Any

import torch
from torch import Tensor

from kanext import _native
from kanext._torch_compat import get_current_stream

_REINSTALL = "reinstall it with `pip install --force-reinstall --no-deps --no-cache-dir .`"
# By the name of the CUDA error.
_ADVICE = {
    "cudaErrorInsufficientDriver": "The NVIDIA driver is missing, or older than the CUDA toolkit",
    "cudaErrorUnsupportedPtxVersion": "The NVIDIA driver is older than the CUDA toolkit",
}


class Gpu:
    def __init__(self, index: int, kernels: Any) -> None:
        if kernels is None:
            raise RuntimeError(
                "kanext was built without its CUDA kernels. Install the CUDA toolkit, put nvcc on "
                f"the PATH and {_REINSTALL}, or keep the model on the CPU."
            )
        try:
            self.native = kernels.get_gpu(index)  # `Gpu` of csrc/cuda/kernels.h
        except RuntimeError as error:
            cause = _ADVICE.get(str(error).partition(":")[0])
            advice = (
                f"{cause} that built kanext. Update the driver, or put an older nvcc on the PATH"
                if cause
                else f"They are built for {kernels.ARCHITECTURES}. If that is not this GPU, set "
                "TORCH_CUDA_ARCH_LIST to its compute capability"
            )
            raise RuntimeError(
                f"kanext's kernels cannot run on cuda:{index} ({error}). {advice} and {_REINSTALL}."
            ) from error
        self.index, self.kernels = index, kernels

    @property
    def feature_level(self) -> int:
        """90 if the loaded kernels have wgmma, 80 if they have mma.sync, and otherwise 0."""
        return int(self.native[3])

    def get_stream(self) -> int:
        return get_current_stream(self.index)

    def is_capturing(self) -> bool:
        with torch.cuda.device(self.index):
            return torch.cuda.is_current_stream_capturing()

    def multiply(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        """out = a b by cuBLAS; half-precision factors sum into a float32 `out`."""
        # With `out` given, autocast leaves the product alone.
        if a.dtype == out.dtype:
            torch.mm(a, b, out=out)
        elif self._can_mix_precisions(a.dtype):
            torch.mm(a, b, out_dtype=out.dtype, out=out)
        else:
            torch.mm(a.float(), b.float(), out=out)

    def _can_mix_precisions(self, dtype: torch.dtype) -> bool:
        """Whether torch takes `out_dtype` for these factors."""
        if dtype == torch.bfloat16:
            return self.feature_level >= 80
        return not torch.backends.cuda.matmul.allow_fp16_accumulation


@functools.cache
def get_gpu(index: int) -> Gpu:
    """Raises RuntimeError, saying what to do, if the kernels cannot run there."""
    return Gpu(index, _native.cuda)


def diagnose_gpu(index: int) -> str | None:
    """Why layers cannot run on that GPU and what to do about it, or None if they can."""
    try:
        if torch.version.hip is None:
            get_gpu(index)
    except RuntimeError as error:
        return str(error)
    return None


def allows_tf32(is_convolution: bool = False) -> bool:
    """The setting that `nn.Linear` follows, or the one that `nn.Conv2d` follows."""
    backends: Any = torch.backends
    settings = backends.cudnn.conv if is_convolution else backends.cuda.matmul
    return bool(settings.fp32_precision == "tf32")
