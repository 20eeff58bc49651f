"""The ways to run a pass on a GPU. Each fills the results of the `Operation` that it is given."""

from typing import Protocol

import torch

from kanext.ops.call import Convolution, address
from kanext.ops.cuda import cublas, cudnn
from kanext.ops.cuda.operation import Operation, describe_matrix


class Algorithm(Protocol):
    def is_supported(self, operation: Operation, pass_index: int) -> bool: ...

    def run(self, operation: Operation, pass_index: int, workspace_bytes: int = 0) -> int:
        """Run the pass, and return the `workspace_bytes` to pass for the same sizes next time."""


class FusedAlgorithm:
    """Runs a pass in one native call. `index` is `Algorithm` of csrc/cuda/kernels.h."""

    def __init__(self, index: int) -> None:
        self.index = index

    def is_supported(self, operation: Operation, pass_index: int) -> bool:
        return bool(operation.run_kernel("is_supported", self.index, pass_index))

    def run(self, operation: Operation, pass_index: int, workspace_bytes: int = 0) -> int:
        y, (grad_x, weight, scaler, base) = operation.y, operation.gradients
        workspace = y.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
        required_bytes: int = operation.run_kernel(
            "run_pass",
            self.index,
            pass_index,
            describe_matrix(y),
            describe_matrix(grad_x),
            (address(weight), address(scaler), address(base)),
            address(workspace),
            workspace_bytes,
        )
        if required_bytes <= workspace_bytes:
            return required_bytes
        del workspace  # nothing ran
        return self.run(operation, pass_index, required_bytes)


class LibraryAlgorithm:
    """Expands the basis in chunks, and leaves the products to cuBLAS or cuDNN."""

    def is_supported(self, operation: Operation, pass_index: int) -> bool:
        return True

    def run(self, operation: Operation, pass_index: int, workspace_bytes: int = 0) -> int:
        call = operation.call
        products = (
            cudnn.ExpandedConvolution(operation, call)
            if isinstance(call, Convolution)
            else cublas.ExpandedLinear(operation, call)
        )
        passes = (
            products.compute_output,
            products.compute_input_gradient,
            products.compute_parameter_gradients,
        )
        with torch.autocast(operation.y.device.type, enabled=False):
            passes[pass_index]()
        return 0


ALGORITHMS: dict[str, Algorithm] = {
    "gather": FusedAlgorithm(0),
    "mma": FusedAlgorithm(1),
    "wgmma": FusedAlgorithm(2),
    "cublas": LibraryAlgorithm(),
}
