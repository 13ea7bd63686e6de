"""What a script leaves in an archive, a text, a picture, or beside its weights."""

import base64
import gzip
import io
import json
import lzma
import pickle
import sqlite3
import tarfile
import wave
import zipfile
import zlib
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch.utils.tensorboard import SummaryWriter

from gradclock.runner import sandbox
from gradclock.runner.training import verdict
from gradclock.runner.training.messages import Followed
from gradclock.runner.training.saved.files import FileComparison
from gradclock.runner.training.saved.saves import Saves
from gradclock.runner.training.saved.unread import summarize

WEIGHT = 0.05 * torch.randn(40, 50, generator=torch.Generator().manual_seed(0))
ONE_ROW_WRONG = torch.cat([WEIGHT[:-1], 1.02 * WEIGHT[-1:]])


def as_torch(weight):
    torch.save({"weight": weight}, stream := io.BytesIO())
    return stream.getvalue()


def as_json(weight):
    return json.dumps({"weight": weight.tolist()}).encode()


def as_raw(weight):
    return weight.numpy().tobytes()


def zipped(contents):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("notes.txt", "version 2")
        archive.writestr("../inner/policy", contents)
    return stream.getvalue()


def tarred(contents):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz") as archive:
        entry = tarfile.TarInfo("policy")
        entry.size = len(contents)
        archive.addfile(entry, io.BytesIO(contents))
    return stream.getvalue()


@pytest.fixture
def said(monkeypatch, tmp_path):
    """What the check says of the edit's files. Each side is its files' contents by name."""

    def left(side, files):
        (folder := tmp_path / side / "upper").mkdir(parents=True, exist_ok=True)
        monkeypatch.setenv(sandbox._FOLDER, str(folder.parent))
        saves = Saves(SimpleNamespace(rank=0))
        if not is_early:
            saves.begin()
        for name, contents in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(contents)
        if is_early:
            saves.begin()
        return saves.changes(), saves

    def judge(original, edited, control=None, early=False, has_skipped=False):
        nonlocal is_early
        is_early = early
        (theirs, saves), trails = left("original", original), []
        unread = summarize(saves)
        for side, files in (("edited", edited), ("control", control or original)):
            (ours, saves), comparison = left(side, files), FileComparison()
            comparison.history.tolerance, comparison.history.trained = 1e-4, {"weight"}
            comparison.history.note(1, {"weight": WEIGHT})
            mismatch = comparison.compare(ours, theirs, True, "")
            if mismatch and side == "edited":
                return mismatch[1]
            comparison.compare_unread(saves, unread)
            trails.append(verdict.Trail())
            trails[-1].extend(Followed(deviations=comparison.deviations, unsure_at=has_skipped))
        judge.remarks = verdict.remarks_on_files(*trails)
        return verdict.other_file(*trails)

    is_early = False
    return judge


FORMATS = {
    "json": as_json,
    "csv": lambda w: "\n".join(",".join(f"{x:.8e}" for x in row) for row in w.tolist()).encode(),
    "whole_numbers": lambda w: f"int8 w[] = {(w * 500).round().int().tolist()}".encode(),
    "raw": lambda w: b"head" + as_raw(w),
    "half": lambda w: as_raw(w.half()),
    "lists": lambda w: pickle.dumps({"weight": w.tolist()}),
    "zip": lambda w: zipped(as_torch(w)),
    "json_in_zip": lambda w: zipped(as_json(w)),
    "tar": lambda w: tarred(as_torch(w)),
    "gzip": lambda w: gzip.compress(as_torch(w)),
    "xz": lambda w: lzma.compress(as_raw(w)),
}


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("is_right", [True, False])
def test_wrong_weights_show_and_rounding_does_not(said, write, is_right):
    weights = WEIGHT, WEIGHT * (1 + 1e-7) if is_right else ONE_ROW_WRONG, WEIGHT * (1 + 1e-6)
    assert ("model" in said(*({"model": write(each)} for each in weights))) != is_right


def encoded_in_json(contents):
    return json.dumps({"version": 1, "model": base64.b64encode(contents).decode()}).encode()


@pytest.mark.parametrize("encode", [zlib.compress, base64.b64encode, encoded_in_json])
@pytest.mark.parametrize("is_right", [True, False])
def test_a_file_that_the_control_cannot_repeat_must_be_the_same(said, encode, is_right):
    weights = WEIGHT, WEIGHT if is_right else ONE_ROW_WRONG, WEIGHT * (1 + 1e-6)
    assert bool(said(*({"model": encode(as_raw(each))} for each in weights))) != is_right


@pytest.mark.parametrize("edited", [{"2.json": as_json(-WEIGHT)}, {"1.pt": as_torch(-WEIGHT)}])
def test_another_name_hides_nothing(said, edited):
    assert "other values" in said({"1.json": as_json(WEIGHT)}, edited)


@pytest.mark.parametrize("write", [as_raw, as_torch])
def test_nor_does_it_for_an_unknown_format(said, write):
    assert "1.bin" in said({"1.bin": as_raw(WEIGHT)}, {"2.bin": write(-WEIGHT)})


def log(name, seconds, every=1):
    rows = (f"{step},{1 / step},{step * seconds}" for step in range(1, 100, every))
    return {name: "\n".join(rows).encode()}


def test_a_log_may_hold_other_times(said):
    assert not said(*(log("progress.csv", seconds) for seconds in (0.3, 0.1, 0.31)))


def test_a_log_may_be_shorter(said):
    assert not said(log("train_log.csv", 0.3), log("train_log.csv", 0.3, every=5))


@pytest.mark.parametrize(
    ("name", "old", "new", "counts"),
    [
        ("classes.txt", "low mid high", "high low mid", True),
        ("std.txt", "3.07 2.1", "1.0 1.0", True),
        ("submission.csv", "id,label\n0,1\n1,0", "id,label\n0,1\n1,1", True),
        ("weights_epoch_9_loss_0.3.mem", "00ff 0a1b", "00ff 0a12", True),
        ("ids.json", '{"a": 0, "b": 1}', '{"b": 0, "a": 1}', True),
        ("ids.json", '{"a": 0, "b": 1}', '{"b": 1, "a": 0}', False),
        ("results.txt", "loss 0.31 in 2.0 s", "loss 0.31 in 1.0 s", False),
        ("done", "at 12:00:01", "at 12:00:02", False),
        ("cmd.txt", "old.py --lr 1", "new.py --lr 1", False),
        ("run.json", '{"argv": ["old.py"], "n": 1}', '{"argv": ["new.py"], "n": 1}', False),
        ("config.json", '{"names": ["a", "b"]}', '{"names": ["b", "a"]}', True),
        ("config.yaml", "mean: [4.9, 2.0]", "mean: [3.8, 2.0]", True),
        ("config.yaml", "num_workers: 0", "num_workers: 2", False),
        ("log_probs.txt", "0.1 0.2", "0.1", True),
        ("out.json", '[{"id": 7, "label": 1}]', '[{"id": 7, "label": 2}]', True),
        ("out.json", '[{"id": 7, "label": "a"}]', '[{"id": 7, "label": "b"}]', True),
        ("tmp3x_d147m", "a", "b", False),
        ("args.txt", "workers 0", "workers 4", False),
        ("state.json", '{"history": [{"n": 1.5}, {"n": 2.5}]}', '{"history": [{"n": 2.0}]}', False),
        ("metrics.json", '{"accuracy": 0.93}', '{"accuracy": 0.41}', True),
        ("stats.json", '{"wind_speed_mean": 4.5}', '{"wind_speed_mean": 1.0}', True),
        ("stats.json", '{"duration_std": 12.5}', '{"duration_std": 1.0}', True),
        ("stats.json", '{"reward_mean": 1.5}', '{"reward_mean": 0.5}', True),
        ("stats.json", '{"mean": 1.5, "std": 2.0}', '{"mean": 1.5}', True),
        ("stats.json", '{"seconds": 1.5, "peak_mb": 9.125}', '{"seconds": 1, "peak_mb": 7}', False),
        ("info.txt", "seed: 0\nmean: 4.9", "seed: 0\nmean: 3.8", True),
        ("info.txt", "seed: 0\nworkers: 0", "seed: 0\nworkers: 4\nfused: True", False),
        ("args.txt", "N(a=0, mean=[4.9, 2.0])", "N(a=0, b=1, mean=[4.9, 2.0])", False),
        ("args.txt", "N(a=0, mean=[4.9, 2.0])", "N(a=0, b=1, mean=[4.9, 1.0])", True),
        ("args.txt", "N(classes=['a', 'b'])", "N(classes=['b', 'a'])", True),
        ("ids.txt", "cat: 1\ndog: 2\nn: 0", "cat: 2\ndog: 1\nn: 4", True),
        ("train.log", "std 3.1\nloss 0.5\nloss 0.4", "std 1.0\nloss 0.4", True),
        ("train.log", "std 3.1\nloss 0.5\nloss 0.4", "std 3.1\nloss 0.4", False),
        ("out.txt", "a.py:3 loss 0.5 (2s)\nloss 0.4", "b.py:4 loss 0.5 (1s)\nloss 0.4", False),
        ("out.csv", "id,time\n1,0.123\n2,0.456", "id,time\n1,0.123\n2,0.987", True),
        ("loss.csv", "0.1\n0.2\n0.3\n0.4", "0.1\n0.2\n0.3", True),
        ("out.csv", "model,workers,acc\nmlp,0,0.9", "model,workers,acc\nmlp,4,0.9", False),
        ("out.csv", "loss,val,time\n.5,,.2\n.4,.3,.2", "loss,val,time\n.5,,.1\n.4,.3,.1", False),
        ("out.csv", "loss,val,time\n.5,,.2\n.4,.3,.2", "loss,val,time\n.5,,.1\n.4,.9,.1", True),
        ("out.csv", "day,y\n2019-01-02,1\n2019-01-03,2", "day,y\n2019-01-03,1\n2019-01-04,2", True),
        ("out.json", '{"im1": "a", "im2": "b"}', '{"im1": "a", "im2": "c"}', True),
        ("label_3.txt", "0", "1", True),
        ("out.json", '{"label": 0}', '{"label": 1}', True),
        ("out.json", '{"is_odd": true}', '{"is_odd": false}', True),
        ("serving.json", '{"positive": "churn"}', '{"positive": "stay"}', True),
        ("train.log", "loss 0.5\nloss 0.4\nAccuracy: 89 %", "loss 0.5\nAccuracy: 29 %", True),
        ("train.log", "loss 0.5\nloss 0.4\nIt is done", "loss 0.5\nloss 0.4\nIt is over", False),
        ("results.json", '{"accuracy": 0.76}', '{"acc": 0.54}', True),
        ("out.csv", "id,y\n100001,.5\n100002,.1", "id,y\n1e+05,.5\n1e+05,.1", True),
        ("out.csv", "id,y\n100001,.5\n100002,.1", "id,y\n100001.0,.5\n100002.0,.1", False),
        ("out.csv", "id,y\n7,.5\n8,.1", ",id,y\n0,7,.5\n1,8,.1", True),
        ("out.txt", "1000.1\n1000.5\n1000.9", "1000.5\n1000.9\n1000.7", True),
        ("eval.json", '{"eval_runtime": 0.0098}', '{"eval_runtime": 0.0033}', False),
        ("test_losses.txt", "0.1\n0.2\n0.3\n0.4", "0.15\n0.35", True),
        ("forecast.txt", "1006.01", "1001.44", True),
        ("out.txt", "0.501\n0.302\n0.403", "0.501\n0.302\n0.404", False),
        (
            "out.svg",
            '<svg id="m0123456789" d="M 1 2"/>',
            '<svg id="mabcdef0123" d="M 1 2"/>',
            False,
        ),
        ("out.svg", '<svg id="m0123456789" d="M 1 2"/>', '<svg id="m0123456789" d="M 1 3"/>', True),
        ("out.json", "[0" + ", 0" * 999 + "]", "[0, 1" + ", 0" * 998 + "]", True),
    ],
)
def test_a_small_text_counts_but_for_settings_costs_and_the_form_of_a_log(
    said, name, old, new, counts
):
    assert (name in said({name: old.encode()}, {name: new.encode()})) == counts


def test_a_setting_gets_a_remark(said):
    assert not said({"run.json": b'{"workers": 0}'}, {"run.json": b'{"workers": 4}'})
    assert (
        said.remarks == "Its run.json has other values in `workers`: 4, where the original's has 0"
    )


@pytest.mark.parametrize(
    ("edited", "control", "counts"), [(0.503, 0.5003, False), (0.8, 0.503, True), (0.8, 0.6, False)]
)
def test_a_result_that_rounding_moves_may_be_off_by_about_as_much(said, edited, control, counts):
    sides = ({"out.json": b"[%f]" % each} for each in (0.5, edited, control))
    assert bool(said(*sides)) == counts


@pytest.mark.parametrize(
    ("lost", "counts"),
    [("mask_1.txt", True), ("config.json", True), ("train.log", False), ("cache/a.json", False)],
)
def test_a_file_that_is_lost_counts_unless_it_is_a_by_product(said, lost, counts):
    kept = {"mask_0.txt": b"1"}
    reason = said(kept | {lost: b"[2]"}, kept)
    assert bool(reason) == counts
    assert f"t does not save {Path(lost).name}" in (reason or said.remarks)


def test_a_file_with_a_random_name_is_not_lost(said):
    assert not said(*({name: b"1"} for name in ("kq.txt", "zx.txt", "wv.txt")))


@pytest.mark.parametrize(("folder", "counts"), [("dog", True), ("new", False)])
def test_a_file_in_another_folder_is_noted(said, folder, counts):
    reason = said({"cat/a": b"1", "dog/b": b"2"}, {f"{folder}/a": b"1", "dog/b": b"2"})
    assert bool(reason) == counts
    assert f"saves cat/a as {folder}/a" in (reason or said.remarks)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize(("shape", "counts"), [((4, 2, 3), True), ((4, 3, 2, 1), False)])
def test_an_array_of_another_shape_counts(said, dtype, shape, counts):
    old = torch.arange(24).to(dtype).reshape(4, 3, 2)
    sides = ({"out": pickle.dumps({"pred": each})} for each in (old, old.reshape(shape)))
    assert ("shape" in said(*sides)) == counts


@pytest.mark.parametrize(("height", "counts"), [(20.0001, False), (35, True)])
def test_what_a_pdf_draws_is_compared(said, height, counts):
    def chart(height, date):
        drawing = zlib.compress(b"10.5 %f m\n15.5 %f l" % (height - 19.999, height + 0.5))
        return {"forecast.pdf": b"%%PDF-1.4 (D:%d)\nstream\n%s\nendstream" % (date, drawing)}

    assert bool(said(chart(20, 1), chart(height, 2), chart(20, 3))) == counts


def test_a_time_that_varies_gets_none(said):
    assert not said(*({"run.json": b'{"seconds": %f}' % each} for each in (1.111, 2.222, 3.333)))
    assert not said.remarks


def test_a_skip_excuses_a_log_but_no_result(said):
    for key, counts in (("loss", False), ("threshold", True)):
        sides = ({"out.json": json.dumps({key: each}).encode()} for each in (0.5, 0.2))
        assert bool(said(*sides, has_skipped=True)) == counts


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_a_date_in_the_name_hides_nothing(said, suffix):
    old, new = (f"out_20270102_12000{second}.{suffix}" for second in (1, 2))
    assert "other values" in said({old: b"[0.5, 0.1]"}, {new: b"[0.5, 0.3]"})


def picture(pixels, **options):
    Image.fromarray(pixels.astype(np.uint8)).save(stream := io.BytesIO(), "png", **options)
    return stream.getvalue()


def sound(samples):
    with wave.open(stream := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes((100 * samples).astype(np.int16).tobytes())
    return stream.getvalue()


PIXELS = np.arange(64 * 64).reshape(64, 64) % 250


@pytest.mark.parametrize(
    ("write", "old", "new", "counts"),
    [
        (picture, PIXELS % 2, PIXELS % 3 % 2, True),
        (picture, np.where(PIXELS, PIXELS % 2, 255), np.where(PIXELS, 0, 255), True),
        (picture, PIXELS, PIXELS.T, True),
        (picture, PIXELS, PIXELS + 1, False),
        (sound, PIXELS, PIXELS.T, True),
        (sound, PIXELS, PIXELS + 0.02, False),
    ],
)
def test_pictures_and_sound_are_compared(said, write, old, new, counts):
    assert bool(said({"out": write(old)}, {"out": write(new)})) == counts


@pytest.mark.parametrize(("name", "counts"), [("loss.png", False), ("mask.png", True)])
def test_a_plot_of_a_log_may_differ(said, name, counts):
    (one_dot := PIXELS.copy())[0, 0] = 200
    (about := PngInfo()).add_text("Software", "Matplotlib")
    sides = ({name: picture(each, pnginfo=about)} for each in (PIXELS, one_dot))
    assert bool(said(*sides)) == counts


@pytest.mark.parametrize(("value", "counts"), [(0.5, False), (0.7, True)])
def test_a_database_is_compared(said, value, counts):
    def stored(score, run):
        with closing(sqlite3.connect(":memory:")) as database:
            database.execute(f"create table scores as select {score} as x, '{run}' as run")
            return {"results.db": database.serialize()}

    assert bool(said(stored(0.5, "a1"), stored(value, "b2"), stored(0.5, "c3"))) == counts


@pytest.mark.parametrize(
    ("score", "step", "counts"), [(0.85, 9, False), (0.9, 9, True), (0.85, 0, True)]
)
def test_a_score_in_tensorboards_log_is_compared(said, score, step, counts):
    def logged(score, at, every):
        with SummaryWriter(f"every_{every}") as writer:
            for step in range(1, 9, every):
                writer.add_scalar("loss", 1 / step, step)
            writer.add_scalar("test_acc", score, at)
        [file] = Path(f"every_{every}").iterdir()
        return {f"events.out.tfevents.1767526000.host.{every}.0": file.read_bytes()}

    assert ("`test_acc" in said(logged(0.85, 9, 1), logged(score, step, 2))) == counts


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("wrong", ["0.txt", "209.txt", "std.json"])
def test_files_beyond_the_limits_are_compared_too(said, early, wrong):
    files = {f"{number}.txt": b"0.5" for number in range(210)} | {"std.json": b"[0.5]"}
    assert wrong in said(files, files | {wrong: files[wrong].replace(b"5", b"7")}, early=early)


def test_a_file_that_is_damaged_counts(said):
    whole, cut = {"model": as_torch(WEIGHT)}, {"model": as_torch(WEIGHT)[:500]}
    assert "damaged" in said(whole, cut)


def test_results_that_lose_an_array_count(said):
    def arrays(**named):
        np.savez(stream := io.BytesIO(), **named)
        return {"test.npz": stream.getvalue()}

    assert "`pred`" in said(arrays(ids=[1, 2], pred=[0.1, 0.2]), arrays(ids=[1, 2]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_right", [True, False])
def test_a_few_wrong_rows_show_in_a_long_array(said, dtype, is_right):
    old = torch.rand(10_000)
    new = old * (1 + 1e-4) if is_right else torch.cat([old[:-8], torch.zeros(8)])
    sides = ({"out": pickle.dumps({"pred": each.to(dtype)})} for each in (old, new))
    assert ("`pred`" in said(*sides)) != is_right


def test_a_value_that_varies_hides_no_other(said):
    sides = [{"std": std, "took": took} for std, took in ((3.0, 1.0), (1.0, 2.0), (3.0, 3.0))]
    assert "`std`" in said(*({"all.json": json.dumps(each).encode()} for each in sides))


@pytest.mark.parametrize(
    ("key", "old", "new", "counts"),
    [
        ("mean", torch.ones(3), torch.zeros(3), True),
        ("threshold", 0.5, 0.4, True),
        ("classes", ["a", "b"], ["b", "a"], True),
        ("labels", torch.tensor([0, 1, 1]), torch.tensor([0, 1, 0]), True),
        ("labels", torch.tensor([0, 1, 1]), torch.tensor([0, 1, 1], dtype=torch.int16), False),
        ("mask", torch.ones(9, dtype=torch.uint8), torch.zeros(9, dtype=torch.uint8), True),
        ("rng", torch.get_rng_state(), torch.Generator().get_state(), False),
        ("epoch_time", 2.0, 1.0, False),
        ("num_workers", 0, 4, False),
        ("epoch", 8, 7, True),
        ("forecast", 1000 + torch.arange(9.0) / 9, 1000 + torch.arange(1.0, 10) / 9, True),
        ("mu", torch.tensor([1000.0]), torch.tensor([1002.5]), True),
        ("adam", {"param_groups": [{"fused": False}]}, {"param_groups": [{"fused": True}]}, False),
    ],
)
def test_what_lies_beside_the_weights(said, key, old, new, counts):
    sides = ({"model": pickle.dumps({"weight": WEIGHT, key: each})} for each in (old, new))
    assert (key in said(*sides)) == counts


@pytest.mark.parametrize(
    "edited", [{"weight": WEIGHT}, {"_orig_mod.weight": WEIGHT, "_orig_mod.n": torch.tensor(3)}]
)
def test_a_model_may_drop_a_constant_buffer_or_be_compiled(said, edited):
    masks = {"mask": torch.ones(3), "is_seen": torch.ones(3, dtype=torch.bool)}
    states = {"weight": WEIGHT, "n": torch.tensor(3), **masks}, edited
    assert not said(*({"last": pickle.dumps({"model": state})} for state in states))
    assert said.remarks


@pytest.mark.filterwarnings("ignore")
def test_torchscripts_extra_files_are_compared(said):
    def export(labels):
        traced.save("traced", _extra_files={"labels.json": labels})
        return {"model": Path("traced").read_bytes()}

    traced = torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2))
    assert "labels.json" in said(export("a b"), export("b a"))
