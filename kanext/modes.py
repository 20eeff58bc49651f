"""State that is set for a while and then put back, also when threads overlap."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

_CPU = torch.device("cpu")

# Held while this module saves, sets or restores state, but not in the body of a context.
STATE_LOCK = threading.RLock()


@dataclass(eq=False)
class _Scope:
    """An active context. `restore_callbacks` undo its changes to `resources`, in order."""

    resources: set[Hashable]
    restore_callbacks: list[Callable[[], object]]


_active_scopes: list[_Scope] = []  # of all threads, in order of entry


@contextmanager
def _override_state(
    resources: Iterable[Hashable],
    get_state: Callable[[], Any],
    set_state: Callable[[Any], object],
    new_state: object,
) -> Iterator[None]:
    """Set `new_state`, and restore the previous state once no later context uses `resources`."""
    scope = _Scope(set(resources), [])
    try:
        with STATE_LOCK:
            previous_state = get_state()
            scope.restore_callbacks.append(lambda: set_state(previous_state))
            _active_scopes.append(scope)
            set_state(new_state)
        yield
    finally:
        with STATE_LOCK:
            if scope in _active_scopes:
                _close_scope(scope)


def _close_scope(scope: _Scope) -> None:
    index = _active_scopes.index(scope)
    del _active_scopes[index]
    for later in _active_scopes[index:]:
        # It saved this scope's override as the original state, so it inherits the restore.
        if not later.resources.isdisjoint(scope.resources):
            if later.resources <= scope.resources:
                later.restore_callbacks.clear()
            later.restore_callbacks += scope.restore_callbacks
            later.resources |= scope.resources
            return
    for restore in scope.restore_callbacks:
        restore()


def in_mode(model: nn.Module, *, training: bool) -> AbstractContextManager[None]:
    """Put the whole model in training or eval mode, then give each module its own mode back."""
    # A module from torch.jit.freeze has no mode.
    modules = [module for module in model.modules() if hasattr(module, "training")]
    return _override_state(
        map(id, modules),
        lambda: {module: module.training for module in modules},
        lambda modes: _set_modes(model, modes),
        dict.fromkeys(modules, training),
    )


def disable_parameter_gradients(model: nn.Module) -> AbstractContextManager[None]:
    """Clear `requires_grad` on every parameter, then give each its own flag back."""
    parameters = list(model.parameters())

    def set_flags(flags: list[bool]) -> None:
        for parameter, flag in zip(parameters, flags, strict=True):
            if parameter.requires_grad != flag:
                parameter.requires_grad_(flag)

    return _override_state(
        map(id, parameters),
        lambda: [parameter.requires_grad for parameter in parameters],
        set_flags,
        [False] * len(parameters),
    )


def _set_modes(model: nn.Module, modes: dict[nn.Module, bool]) -> None:
    # A module may override train() to do more than set flags. One from torch.export refuses it.
    if model in modes:
        with suppress(NotImplementedError):
            model.train(modes[model])
    for module, training in modes.items():
        module.training = training


def training_mode(model: nn.Module) -> AbstractContextManager[None]:
    """In a model that is in training mode already, a part in eval mode was frozen on purpose."""
    return nullcontext() if model.training else in_mode(model, training=True)


def global_state(device: torch.device) -> list[Tensor]:
    """The states of the global generators that a model on `device` may draw from."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states


def drew_since(states: list[Tensor], device: torch.device) -> bool:
    """Whether a global generator has moved on from that `global_state`."""
    return not all(map(torch.equal, states, global_state(device)))


def set_global_state(states: list[Tensor], device: torch.device) -> None:
    with STATE_LOCK:
        torch.set_rng_state(states[0])
        if device.type != "cpu":
            torch.get_device_module(device).set_rng_state(states[1], device)


@contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seed the global generators of the CPU and of `device`, then put them back as they were."""
    fresh = [torch.Generator(each).manual_seed(seed).get_state() for each in (_CPU, device)]
    with _override_state(
        (_CPU, device),
        lambda: global_state(device),
        lambda states: set_global_state(states, device),
        fresh,
    ):
        yield
