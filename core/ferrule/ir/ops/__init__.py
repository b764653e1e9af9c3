"""Every op, declared once. `arithmetic`, `movement` and `loops` hold the primitives, which are all
that a backend needs; the rest are composites, which decompose into them."""
