import pytest
import torch

import gradclock
from gradclock.runner.factories.built import BuiltCase
from support import CASES, entry


def test_a_read_in_backward_names_its_line_and_the_forward_line():
    built = BuiltCase(entry(f"{CASES}/slow/scalar_reads.py:slow")).start()
    message = r"scalar_reads.py:18, in the backward of \S*scalar_reads.py:37"
    with pytest.raises(gradclock.ScalarReadError, match=message), gradclock.forbid_scalar_reads():
        built()


@pytest.mark.parametrize("read", [float, int, bool, torch.Tensor.item])
def test_a_read_in_forward_raises_only_inside_the_block(read):
    with (
        pytest.raises(gradclock.ScalarReadError, match="test_reads.py"),
        gradclock.forbid_scalar_reads(),
    ):
        read(torch.ones(3)[0])
    assert read(torch.ones(3)[0]) == 1


def test_a_healthy_model_passes():
    built = BuiltCase(entry(f"{CASES}/slow/scalar_reads.py:fixed")).start()
    with gradclock.forbid_scalar_reads():
        assert len(built()) == 8
