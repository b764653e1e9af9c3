"""Equality of floats as bit patterns."""

import numpy as np


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32), strict=True)
