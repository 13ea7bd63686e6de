"""From suspects to findings, and the changes to a step that are tried on a copy."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import gradclock
from gradclock.core.charges import Charge, Site, Suspect, Trial
from gradclock.core.findings import Finding
from gradclock.diagnose.parts import loader_trials, optimizer_part
from gradclock.jobs.explain import settle
from gradclock.report.findings import summarise
from gradclock.verify import steps
from support import entry

HERE, THERE = Site("m.py", 1, ""), Site("m.py", 2, "")


def suspect(cause, kind, site, share, speedup=None, needs_proof=False):
    finding = Finding(cause=cause, kind=kind, share=share, confirmed_speedup=speedup)
    finding.update(site._asdict())
    charges = [Charge(site, kind, share)] * (cause == kind)
    return Suspect(finding, Trial(), frozenset([site]), charges, needs_proof)


def test_a_detector_replaces_the_measure_of_the_same_time_and_the_larger_stake_is_first():
    suspects = [
        suspect("select_in_loop", "zeros", HERE, 0.25),
        suspect("zeros", "zeros", HERE, 0.3),
        suspect("inflated", "inflated", THERE, 0.5),
    ]
    findings, kinds = settle(suspects, [Charge(THERE, "floor", 0.2)])
    assert [finding.cause for finding in findings] == ["inflated", "select_in_loop"]
    assert kinds == pytest.approx({"inflated": 0.5, "zeros": 0.3, "floor": 0.2})


@pytest.mark.parametrize(("speedup", "cause"), [(None, "slow_kernel"), (4, "float64")])
def test_a_setting_explains_a_slow_kernel_only_once_its_trial_is_faster(speedup, cause):
    suspects = [
        suspect("float64", "setting", HERE, 0.75, speedup, needs_proof=True),
        suspect("slow_kernel", "slow_kernel", HERE, 0.8),
    ]
    assert [finding.cause for finding in settle(suspects, [])[0]] == [cause]


@pytest.mark.parametrize(
    ("near", "words"), [(0.9, "Nothing stands out.\n- 90%"), (0.3, "is unknown")]
)
def test_nothing_stands_out_only_near_the_floor(near, words):
    explanation = {"findings": [], "lines": [], "phases": {}, "on_gpu": False, "call_s": 1}
    explanation |= {"near_floor": near, "kinds": {"floor": 0.3, "unexplained": 0.7}}
    assert words in summarise(explanation).text


class Items(Dataset):
    def __init__(self, noise=0):
        self.x, self.noise = torch.randn(24, 3), noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[int(index)] + self.noise * torch.randn(3), self.x[index, :2]


def training(data=Items, optimizer=torch.optim.Adam):
    def build(batch_size=8):
        model, items = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), data()
        return gradclock.Workload(
            model,
            *next(iter(DataLoader(items, batch_size))),
            nn.MSELoss(),
            optimizer=optimizer,
            loader=lambda size: DataLoader(items, size, shuffle=True),
        )

    return entry(build, "dataloader", quantity="step")


def tensors():
    return TensorDataset(torch.randn(24, 3), torch.randn(24, 2))


@pytest.mark.parametrize(
    ("planned", "fix"),
    [
        (training(), ("optimizer_with", "fused")),
        (training(), ("optimizer_with", "foreach")),
        (training(), ("preloaded",)),
        (training(), ("with_workers", "1")),
        (training(tensors), ("whole_batches",)),
        (training(optimizer=lambda weights: torch.optim.Adam(weights[2:])), ("freeze_unread",)),
    ],
)
def test_a_change_to_a_step_trains_alike(planned, fix):
    assert steps.why_not_the_same(planned, fix, steps.update_of(planned)) == ""


def test_a_change_that_trains_differently_is_refused():
    planned = training(lambda: Items(noise=1))
    assert "off the original" in steps.why_not_the_same(
        planned, ("preloaded",), steps.update_of(planned)
    )


@pytest.mark.parametrize(
    ("data", "fix"),
    [(tensors, "whole_batches"), (Items, "preloaded"), (lambda: Items(noise=1), "with_workers")],
)
def test_a_loader_gets_the_change_that_its_dataset_allows(data, fix):
    assert [trial.fix[0] for trial in loader_trials(DataLoader(data(), 8), 2)] == [fix]


@pytest.mark.parametrize(
    ("options", "tried"), [({}, ["fused", "foreach"]), ({"foreach": True}, ["fused"])]
)
def test_an_optimizer_is_tried_with_the_faster_options_that_it_lacks(options, tried):
    optimizer = torch.optim.Adam(nn.Linear(1, 1).parameters(), **options)
    assert [trial.fix[1] for trial in optimizer_part([optimizer], HERE).trials] == tried
