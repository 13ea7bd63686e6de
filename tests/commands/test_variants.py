from pathlib import Path

import pytest

import gradclock
from gradclock.cli import main
from gradclock.report.answers import answer
from gradclock.report.view import View
from support import QUICK_WORDS, made_up_run

MODEL = """\
import torch
from torch import nn

def build(batch_size=4, how="right"):
    model = nn.Linear(3, 2, bias=how != "smaller")
    loss_fn = {"summed": nn.MSELoss(reduction="sum"), "rewritten": nn.functional.mse_loss}
    return model, torch.randn(4, 3), torch.randn(4, 2), loss_fn.get(how, nn.MSELoss())
"""


@pytest.mark.parametrize("values", ["+args.how=[{}]", "-m +args.how={}"])
def test_the_answer_says_how_each_variant_stands_to_the_first(values):
    Path("m.py").write_text(MODEL)
    words = values.format("right,rewritten,summed,smaller").split()
    assert (
        main(
            ["run", "m.py:build", "method=backward", *words, "out=o", "tracking=off", *QUICK_WORDS]
        )
        == 0
    )
    text = gradclock.load("o").answer
    assert 'With how="rewritten", the gradient is the same as with how="right".' in text
    assert 'With how="summed", the gradient differs' in text
    assert 'With how="smaller", the gradient was not compared' in text
    assert "error of" not in text


@pytest.mark.parametrize(
    ("outcome", "advice"),
    [("same", "use backward, k=2"), ("differs", "keep backward, k=1"), ("", "keep backward, k=1")],
)
def test_only_a_variant_with_the_same_gradient_is_recommended(outcome, advice):
    first, second = '{"k": 1}', '{"k": 2}'
    record = {"workload": "model", "quantity": "gradient", "args": second, "against": first}
    records = [record | {"outcome": outcome, "evidence": ""}] * bool(outcome)
    run = made_up_run([(2, {"args": first}), (1, {"args": second})], variants=records)
    assert advice in answer(View([run])).text
