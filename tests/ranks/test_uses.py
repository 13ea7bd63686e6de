"""Whether the code shows that a collective's result is only logged."""

import textwrap

import pytest

from gradclock.profiler.ranks.uses import is_only_logged

LOOP = """\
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
        ("dist.all_reduce(bad)\nif bad.item():\n    continue", False),
        ("dist.all_reduce(norm)\nscale = 1 / norm.item()", False),
        ("dist.all_reduce(loss)\nlosses.append(loss.item())\nscheduler.step(min(losses))", False),
    ],
)
def test_a_number_may_steer_training(code, is_logged, tmp_path):
    (file := tmp_path / "train.py").write_text(LOOP + textwrap.indent(code, "    ") + "\n")
    assert is_only_logged((str(file), 4)) == is_logged
