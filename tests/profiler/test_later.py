"""What a script has yet to run, as far as it could make one of `tune`'s changes unsafe."""

import runpy
import sys
from pathlib import Path

import pytest

from gradclock.profiler.later import Later

pytestmark = pytest.mark.usefixtures("no_other_modules")
SCRIPT = """\
import torch
scale, rows = 1, torch.ones(4, 2)
class Data(torch.utils.data.Dataset):
    def __getitem__(self, i):
        return scale * rows[i]
    def redraw(self):
        rows.normal_()
def thaw():
    torch.optim.SGD([weight])
def epoch():
    for _ in range(2):
        pause()
data, weight, image = Data(), torch.ones(1), torch.ones(1)
loader = torch.utils.data.DataLoader(data)
{before}
for number in range(2):
    epoch()
    {within}
{after}
"""


class Paused(Exception):
    pass


def doubts(before="", within="pass", after="", script=SCRIPT):
    def pause():
        frame = sys._getframe(1)
        later, names = Later(frame), frame.f_globals
        later.lines = [line for line in later.lines if line[0] != __file__]
        raise Paused(
            later.may_train({id(names["weight"])}),
            later.may_change(names["data"]),
            later.may_read(["batch_size"], of=names["loader"]),
        )

    Path("train.py").write_text(script.format(before=before, within=within, after=after))
    with pytest.raises(Paused) as paused:
        runpy.run_path(str(Path("train.py").resolve()), {"pause": pause})
    return paused.value.args


@pytest.mark.parametrize(
    "code",
    [
        {"before": "data.redraw(); thaw()"},
        {"within": "print(len(loader.dataset), rows[0], rows.shape, scale, image.grad)"},
    ],
)
def test_what_is_past_or_only_reads_raises_no_doubt(code):
    assert doubts(**code) == ("", "", "")


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ({"after": "thaw()"}, "`SGD` at train.py:9"),
        ({"within": "if number == 9: other.add_param_group({})"}, "`add_param_group`"),
        ({"within": "print(weight.grad)"}, "`grad` at train.py:18"),
    ],
)
def test_frozen_weights_may_be_needed_later(code, said):
    assert said in doubts(**code)[0]


@pytest.mark.parametrize(
    "code", ["data.redraw()", "loader.dataset.size = 3", "scale = 2", "rows[0] = 0", "mix(rows)"]
)
def test_a_dataset_may_change_later(code):
    assert "train.py:18" in doubts(within=code)[1]


def test_a_loop_that_is_not_the_users_cannot_be_read():
    script = SCRIPT.partition("{before}")[0] + "pause()"
    assert all("library" in doubt for doubt in doubts(script=script)[:2])


@pytest.mark.parametrize(("owner", "is_doubtful"), [("loader", True), ("image", False)])
def test_a_loaders_own_settings_may_be_read_later(owner, is_doubtful):
    assert bool(doubts(within=f"print({owner}.batch_size)")[2]) == is_doubtful
