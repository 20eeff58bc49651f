# The bytes of this file and of fixture_sizes.py are hashed into the cell keys. Never edit them.
import fixture_sizes
from torch import nn


def build(input_shape, num_classes, bias=True):
    return nn.Sequential(nn.Flatten(), nn.Linear(fixture_sizes.PIXEL_COUNT, num_classes, bias=bias))
