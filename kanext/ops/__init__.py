"""The operations that every layer is made of, and the backends that run them."""

from kanext.ops.basis import Basis
from kanext.ops.cpu import instruction_set, instruction_sets, use_instruction_set
from kanext.ops.cuda.device import diagnose_gpu as cuda_problem
from kanext.ops.cuda.selection import use_route as use_cuda_route
from kanext.ops.geometry import Geometry
from kanext.ops.routing import add_bias, convolution, expand, layer

__all__ = [
    "Basis",
    "Geometry",
    "add_bias",
    "convolution",
    "cuda_problem",
    "expand",
    "instruction_set",
    "instruction_sets",
    "layer",
    "use_cuda_route",
    "use_instruction_set",
]
