import pytest
import torch

from gradclock.runner.factories.built import BuiltCase
from support import CASES, entry


@pytest.mark.parametrize("name", ["small_mlp", "wide_mlp", "cnn", "transformer"])
def test_the_race_is_run_on_the_agreed_models(name):
    ours, agreed = (BuiltCase(entry(w)).start()() for w in (name, f"{CASES}/speed.py:{name}"))
    torch.testing.assert_close(ours, agreed, rtol=0, atol=0)
