"""Submodules that a kernel may stand in for."""

from collections.abc import Callable

from torch import Tensor, nn

from kanext._torch_compat import may_have_hooks


def is_plain(part: object, kind: type[nn.Module]) -> bool:
    """Whether nobody would miss its call: it is no subclass or wrapper, and it has no hooks."""
    return type(part) is kind and not may_have_hooks(part)


def activate(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The spline needs x too, so an activation that works in place gets a copy."""
    return activation(x.clone() if getattr(activation, "inplace", False) else x)
