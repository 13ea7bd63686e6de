"""Whether the code shows that a collective's result is only logged."""

import textwrap

import pytest

from gradclock.profiler.ranks.uses import is_only_logged

pytestmark = pytest.mark.usefixtures("no_other_modules")
LOOP = """\
total, losses = 0, []
for x in loader:
    loss = model(x).sum() * scale
    loss.backward()
"""


@pytest.mark.parametrize(
    ("code", "is_logged"),
    [
        ("dist.barrier()", True),
        ("dist.all_reduce(loss)\ntotal += loss.item()\nif rank == 0:\n    print(total)", True),
        ("dist.all_reduce(loss)\nloss.div_(2)\nlosses.append(loss.item())", True),
        ("mean = accelerator.gather(loss).mean()\nwriter.add_scalar('loss', mean)", True),
        ("self.log('loss', loss, sync_dist=True)\nscheduler.step(loss)", True),
        ("dist.all_reduce(count)\nmore = model(x).sum() / count.item()\nmore.backward()", False),
        ("losses.append(model.accelerator.gather(loss).mean().item())", True),
        ("dist.all_reduce(loss)\nmodel.beta = loss.item()", False),
        ("dist.all_reduce(loss)\nfor group in groups:\n    group['lr'] = loss.item()", False),
        ("dist.all_reduce(loss)\nbeta = loss.item()\ndef penalty(x):\n    return beta * x", False),
        ("dist.all_reduce(bad)\nif bad.item():\n    continue", False),
        ("dist.all_reduce(norm)\nscale = 1 / norm.item()", False),
        ("dist.all_reduce(loss)\nlosses.append(loss.item())\nscheduler.step(min(losses))", False),
    ],
)
def test_a_number_may_steer_training(code, is_logged, tmp_path):
    (file := tmp_path / "train.py").write_text(LOOP + textwrap.indent(code, "    ") + "\n")
    assert is_only_logged((str(file), 5)) == is_logged


@pytest.mark.parametrize(
    ("code", "is_logged"),
    [
        ("print(count.item())", True),
        ("self.tokens = count.item()", False),
        ("stats['tokens'] = count.item()", False),
        ("global tokens; tokens = count.item()", False),
        ("history.append(count.item())", False),
        ("tokens = count.item(); self.scale = lambda loss: loss / tokens", False),
    ],
)
def test_a_number_that_leaves_its_function_may_steer_training(code, is_logged, tmp_path):
    text = (
        f"def count(self, y, stats):\n    count = y.sum()\n    dist.all_reduce(count)\n    {code}\n"
    )
    (file := tmp_path / "train.py").write_text(text)
    assert is_only_logged((str(file), 3)) == is_logged


@pytest.mark.parametrize(
    ("before", "after", "is_logged"),
    [
        ("def log(value): print(value)", "log(sums)", True),
        ("def log(self, value): self.mean = value", "tracker.log(sums)", False),
        ("def log(value): history.append(value)", "log(sums)", False),
        ("def write(v): kept.append(v)\ndef log(v): write(v)", "log(sums)", False),
        ("def write(v): print(v)\ndef log(v): write(v); logger.log(v)", "log(sums)", True),
        ("last = sums[:1]", "scheduler.step(last.item())", False),
        ("last = sums.clone()", "scheduler.step(last.item())", True),
        ("sums = both.view(2); first, _ = both.unbind()", "scheduler.step(first)", False),
    ],
)
def test_the_scripts_own_loggers_and_views_are_followed(before, after, is_logged, tmp_path):
    text = f"sums = torch.zeros(2)\n{before}\ndist.all_reduce(sums)\n{after}\n"
    (file := tmp_path / "train.py").write_text(text)
    assert is_only_logged((str(file), 3 + before.count("\n"))) == is_logged
