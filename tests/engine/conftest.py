import learners
import pytest
import torch


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """The device that `--device` names. `model_pair` puts Rollyard's model there, and the stock one on the CPU."""
    device = torch.device(request.config.getoption("device"))
    monkeypatch.setattr(learners, "device", device)
    return device


@pytest.fixture
def exact(device):
    """The settings for a run on the device, in float32."""
    return {"device": str(device), "dtype": "float32"}
