import gc


def pytest_collection_finish():
    """Closing a model runs the collector, which would otherwise walk all of torch each time."""
    gc.collect()
    gc.freeze()
