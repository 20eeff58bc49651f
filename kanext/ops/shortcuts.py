"""Recognises a linear layer's call that was checked and sent to a kernel before.

Checks in Python take longer than a small layer's kernel. A tensor guard repeats them in C++.
"""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kanext._torch_compat import can_use_tensor_guards, create_tensor_guard
from kanext.ops.call import Call, Sizes

_MAX_SHAPES, _MAX_GUARDS = 1024, 8

known: dict[tuple[Any, ...], list[tuple[Any, Sizes]]] = {}


def find(tensors: Sequence[Any], basis: tuple[Any, ...]) -> Call | None:
    """`tensors` are x, grid, weight, scaler, base and, going forward, a bias if there is one."""
    if not can_use_tensor_guards():
        return None
    if not isinstance(basis[0], str):  # a user's own has no kernel, and perhaps no hash
        return None
    key, present = _signature(tensors, basis)
    for guard, sizes in known.get(key, ()):
        if guard.check(*present):
            return Call.checked_before(sizes, *tensors[:5])
    return None


def remember(tensors: Sequence[Any], basis: tuple[Any, ...]) -> None:
    """For ordinary tensors that a kernel takes, with a bias only if it is checked."""
    if type(tensors[0]) is not Tensor or tensors[1].requires_grad or find(tensors, basis):
        return
    if not can_use_tensor_guards():
        return
    call = Call(*tensors[:5], *basis)
    if any(map(operator.is_not, call.tensors, tensors[1:])) or not all(
        t.is_contiguous() for t in tensors[5:]
    ):
        return
    if len(known) >= _MAX_SHAPES:
        known.clear()
    key, present = _signature(tensors, basis)
    guard = create_tensor_guard(present)
    known[key] = [(guard, call.sizes), *known.get(key, ())][:_MAX_GUARDS]


def _signature(tensors: Sequence[Any], basis: tuple[Any, ...]) -> tuple[Any, Sequence[Tensor]]:
    key = (
        tensors[0].shape,
        tensors[2].shape,
        basis,
        tensors[3] is None,
        tensors[4] is None,
        len(tensors),
    )
    return key, [t for t in tensors if t is not None] if key[3] or key[4] else tensors
