"""pyopencl, without its own caches: it fails if it cannot write them, and Ferrule has one."""

from __future__ import annotations

import os
import warnings

_unset = "PYOPENCL_NO_CACHE" not in os.environ
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
try:
    import pyopencl as cl
finally:
    if _unset:
        del os.environ["PYOPENCL_NO_CACHE"]

__all__ = ["cl"]

# Some drivers have something to say of every build.
warnings.filterwarnings("ignore", category=cl.CompilerWarning)
