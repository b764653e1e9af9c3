"""Every op, declared once. `matmul` and those of `arithmetic`, `movement` and `loops` are the
primitives, which are all that a backend needs; the rest are composites, which decompose into them.
"""
