"""Generation: the loop, the paged cache, sampling, and the `Model` that users hold."""
