"""Passes from a model's graph to programs that devices can run, in the order in which they run:
`adapt`, `gradients`, `prune_rows`, `fuse`, `place`, `decompose`, `partition`, `plan_memory`.
"""
