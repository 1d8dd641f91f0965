"""The default size of a decoder's cache."""

from types import SimpleNamespace

import pytest
import torch

from rollyard.engine.sampling import limits


@pytest.mark.parametrize(("trained_weights", "expected"), [(0, 4000), (250, 3000), (5000, 1000)])
def test_the_cache_leaves_room_for_gradients_and_the_optimiser(monkeypatch, device, trained_weights, expected):
    monkeypatch.setattr(limits, "free_memory", lambda _: 12_000)
    model = SimpleNamespace(device=device, trained_parameters=[torch.zeros(trained_weights)])
    assert limits.default_cache_bytes(model) == expected
