"""Skip markers for features that only some supported releases have."""

import pytest
import torch

needs_jit_trace = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace"
)
