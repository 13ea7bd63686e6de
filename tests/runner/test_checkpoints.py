"""Reading the files that a script saves."""

import os
import pickle
from argparse import Namespace
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

from gradclock.runner.training.saved import checkpoints

pytestmark = pytest.mark.end_to_end  # as it rests on how torch pickles
FILE = Path("saved.npz")  # its name says nothing


def read():
    found = checkpoints.read(FILE / ".metadata" if FILE.is_dir() else FILE, Path("copy")).tensors
    return {".".join(key): tensor for key, tensor in found.items()}


def as_arrays(model):
    return {key: tensor.numpy() for key, tensor in model.state_dict().items()}


def as_hdf5(model):
    with h5py.File(FILE, "w") as file:
        for key, array in as_arrays(model).items():
            file[key.replace(".", "/")] = array


def as_program(model):
    with FILE.open("wb") as file:
        torch.export.save(torch.export.export(model, EXAMPLE), file)


EXAMPLE = (torch.ones(2, 3),)
GRAPHS = {
    "trace": lambda model: torch.jit.trace(model, EXAMPLE, check_trace=False).save(str(FILE)),
    "script": lambda model: torch.jit.script(model).save(str(FILE)),
    "program": as_program,
    "onnx": lambda model: torch.onnx.export(model, EXAMPLE, FILE, optimize=False),
}
WAYS = GRAPHS | {
    "hdf5": as_hdf5,
    "distributed": lambda model: dcp.save(model.state_dict(), checkpoint_id=FILE),
    "state": lambda model: torch.save(model.state_dict(), FILE),
    "model": lambda model: torch.save(model, FILE),
    "old": lambda model: torch.save(model, FILE, _use_new_zipfile_serialization=False),
    "safetensors": lambda model: save_file(model.state_dict(), FILE),
    "pickle": lambda model: FILE.write_bytes(pickle.dumps(model)),
    "arrays": lambda model: FILE.write_bytes(pickle.dumps(as_arrays(model), protocol=5)),
    "torch_arrays": lambda model: torch.save(as_arrays(model), FILE),
    "numpy": lambda model: np.savez(FILE, **as_arrays(model)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", WAYS)
def test_each_format_gives_the_state_dict(way):
    model = nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.BatchNorm1d(4)))
    model[0].weight.note = "a tensor with attributes is pickled in another way"
    if way not in GRAPHS:
        model.register_buffer("cache", torch.ones(2), persistent=False)
    WAYS[way](model.eval())
    found = {key: t for key, t in read().items() if t.is_floating_point()}
    wanted = {key: t for key, t in model.state_dict().items() if t.is_floating_point()}
    torch.testing.assert_close(found, wanted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", GRAPHS)
def test_a_graphs_operators_show_its_mode_and_its_layers_but_not_its_names(way):
    def operators(model):
        GRAPHS[way](model)
        return checkpoints.read(FILE, Path("copy")).operators

    def model(axis):
        return nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Softmax(axis))

    plain = operators(model(1).eval())
    assert operators(nn.Sequential(model(1)).eval()) == plain
    assert operators(model(0).eval()) != plain
    assert operators(model(1)) != plain


class Threshold(nn.Module):
    def __init__(self, least):
        super().__init__()
        self.least = least

    def forward(self, x):
        return x.relu_() > self.least


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_models_attributes_are_among_its_operators():
    GRAPHS["script"](Threshold(0.9))
    assert checkpoints.read(FILE, Path("copy")).operators == ["aten::relu(_)", "aten::gt(_, 0.9)"]


class Surprise:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_no_code_that_a_file_names_is_run():
    options = Namespace(surprise=Surprise(), scale=torch.ones(1))
    options.itself = options
    torch.save({"options": options, "sparse": torch.eye(2).to_sparse()}, FILE)
    assert read()["options.scale"] == 1
    assert not Path("made").exists()


def test_a_file_that_is_half_written_holds_nothing():
    torch.save(nn.Linear(3, 4).state_dict(), FILE)
    FILE.write_bytes(FILE.read_bytes()[:500])
    assert read() == {}
