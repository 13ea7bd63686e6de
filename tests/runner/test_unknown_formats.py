"""Weights that a script leaves in an archive, or in a format that the check does not know."""

import base64
import gzip
import io
import json
import lzma
import pickle
import tarfile
import zipfile
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gradclock.runner import sandbox
from gradclock.runner.training import verdict
from gradclock.runner.training.messages import Followed
from gradclock.runner.training.saved.files import FileComparison
from gradclock.runner.training.saved.saves import Saves
from gradclock.runner.training.saved.unread import numbers_of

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
        saves.begin()
        for name, contents in files.items():
            (folder / name).write_bytes(contents)
        return saves.changes(), saves.unread()

    def judge(original, edited, control=None):
        (theirs, unread), trails = left("original", original), []
        for side, files in (("edited", edited), ("control", control or original)):
            (ours, own), comparison = left(side, files), FileComparison()
            comparison.history.tolerance, comparison.history.trained = 1e-4, {"weight"}
            comparison.history.note(1, {"weight": WEIGHT})
            mismatch = comparison.compare(ours, theirs, True, "")
            if mismatch and side == "edited":
                return mismatch[1]
            shares = comparison.compare_unread(own, numbers_of(unread))
            trails.append(verdict.Trail())
            trails[-1].extend(Followed(unread=shares, other_outputs=comparison.other_outputs))
        return verdict.other_file(*trails)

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
        (
            "state.json",
            '{"log_history": [{"norm": 1.5}]}',
            '{"log_history": [{"norm": 3.5}]}',
            False,
        ),
    ],
)
def test_a_small_text_counts_unless_it_is_a_log(said, name, old, new, counts):
    assert (name in said({name: old.encode()}, {name: new.encode()})) == counts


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
        ("epoch_time", 2.0, 1.0, False),
        ("num_workers", 0, 4, False),
    ],
)
def test_what_lies_beside_the_weights(said, key, old, new, counts):
    sides = ({"model": pickle.dumps({"weight": WEIGHT, key: each})} for each in (old, new))
    assert (key in said(*sides)) == counts


@pytest.mark.filterwarnings("ignore")
def test_torchscripts_extra_files_are_compared(said):
    def export(labels):
        traced.save("traced", _extra_files={"labels.json": labels})
        return {"model": Path("traced").read_bytes()}

    traced = torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2))
    assert "labels.json" in said(export("a b"), export("b a"))
