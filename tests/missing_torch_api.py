"""Usage: missing_torch_api.py OUTPUT_DIRECTORY PATH...

For each PATH below `torch`, a forked process imports kanext while that API is missing, runs layers
and saves the results as OUTPUT_DIRECTORY/PATH. torch's own code needs these APIs, so each is
restored after the import, as if a release had renamed it. The PATH "none" removes nothing.
"""

import contextlib
import importlib
import io
import multiprocessing
import sys
from operator import attrgetter
from pathlib import Path
from unittest import mock

import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx


class AttributeHider:
    """A proxy for `target` that lacks the attribute at the dotted `path`."""

    def __init__(self, target, path):
        self.target, (self.name, _, self.subpath) = target, path.partition(".")

    def __getattr__(self, name):
        if name == self.name and not self.subpath:
            raise AttributeError(name)
        value = getattr(self.target, name)
        return AttributeHider(value, self.subpath) if name == self.name else value


def import_compat_without(path):
    """Import kanext with `torch.<path>` missing, and return `kanext._torch_compat`."""
    with contextlib.ExitStack() as stack:
        if path == "nn.Module._forward_hooks":  # an instance attribute
            initialize = nn.Module.__init__

            def initialize_without_hooks(module):
                initialize(module)
                del module._forward_hooks

            stack.enter_context(mock.patch.object(nn.Module, "__init__", initialize_without_hooks))
        elif path != "none":
            # Attributes of extension types cannot be deleted, so the lookup goes through a proxy.
            def get_attribute_getter(name):
                return lambda target: attrgetter(name)(
                    AttributeHider(target, path) if target is torch else target
                )

            stack.enter_context(mock.patch("operator.attrgetter", get_attribute_getter))
        importlib.import_module("kanext.ops")
    return sys.modules["kanext._torch_compat"]


def compute_results(model, x):
    """Return tensors from every mode of execution that a private API distinguishes."""
    parameters = list(model.parameters())

    def compute_gradients(forward):
        leaf = x.clone().requires_grad_()
        y = forward(leaf)
        return y, *torch.autograd.grad(y.sin().sum(), [leaf, *parameters])

    def compute_slope(leaf):
        return torch.autograd.grad(model(leaf).sin().sum(), leaf, create_graph=True)[0]

    def compute_scalar(sample):
        return model(sample[None]).sin().sum()

    def compute_tangent():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent

    results = {
        "first call": compute_gradients(model),
        "second call": compute_gradients(model),
        "negated view": model(torch._neg_view(-x)),
        "second order": compute_gradients(compute_slope),
        "forward AD": compute_tangent(),
        "vmap of grad": func.vmap(func.grad(compute_scalar))(x),
        "unbatched input under vmap": func.vmap(lambda scale: scale * model(x))(x.flatten()[:2]),
        "hessian": func.hessian(compute_scalar)(x[0]),
        "two forward levels": func.jacfwd(func.jacfwd(compute_scalar))(x[0]),
        "make_fx": make_fx(model)(x)(x + 1),
        "pre-dispatch": make_fx(model, pre_dispatch=True)(x)(x + 1),
        "compile": compute_gradients(torch.compile(model, backend="eager", fullgraph=True)),
    }
    hook = model[0].base_activation.register_forward_hook(lambda module, args, y: 2 * y)
    results["hook"] = model(x)
    hook.remove()
    return results


def save_results(path, output_directory):
    compat = import_compat_without(path)
    import kanext
    from kanext import doctor
    from kanext.ops import cpu

    torch.manual_seed(0)
    options = {"bias": True, "scale_noise": 5.0, "dtype": torch.float64}
    convolution = kanext.KANConv1d(2, 2, 2, **options)
    model = nn.Sequential(convolution, nn.Flatten(), kanext.KANLinear(4, 3, **options))
    x = torch.randn(5, 2, 3, dtype=torch.float64)
    with contextlib.ExitStack() as stack:
        kernels = {
            name: stack.enter_context(mock.patch.object(cpu, name, wraps=getattr(cpu, name)))
            for name in ("forward", "backward", "convolve", "convolve_backward")
        }
        model(x).sum().backward()
    with (
        contextlib.redirect_stdout(io.StringIO()) as report,
        mock.patch.object(doctor, "_examine_device", return_value=True),
    ):
        is_healthy = doctor.examine()
    outcome = {
        "missing_apis": compat.get_missing_apis(),
        "kernel_call_counts": [kernel.call_count for kernel in kernels.values()],
        "is_healthy": is_healthy,
        "report": report.getvalue(),
        "results": compute_results(model, x),
    }
    torch.save(outcome, output_directory / path)


if __name__ == "__main__":
    # torch initializes these on first use; once here is quicker than once in every process.
    # No backward pass here: after one, autograd can refuse to run in a forked process.
    for function in (torch.compile(nn.Linear(1, 1), backend="eager"), func.jacfwd(torch.sin)):
        function(torch.ones(1))
    make_fx(lambda x: x.sin(), pre_dispatch=True)(torch.ones(1))
    for path in sys.argv[2:]:
        process = multiprocessing.get_context("fork").Process(
            target=save_results, args=(path, Path(sys.argv[1]))
        )
        process.start()
        process.join()
