import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["packed", "in_place"])
def prepare(request):
    """Gives a QuantizedWeight the form that the test is to multiply by."""
    return (lambda weight: weight.pack()) if request.param == "packed" else (lambda weight: weight)


@pytest.fixture
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
