import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def one_torch_thread():
    """The references are many tiny passes, which threads slow a hundredfold on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
