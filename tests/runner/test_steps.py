"""Finding the steps of a loop, with a clock that only the loop moves."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from gradclock.profiler import unsynchronised
from gradclock.runner.loops.steps import Ended, Steps


class Time:
    now = 0.0

    def __call__(self):
        return self.now


def steps_of(loop, count=8):
    """The last step, of a loop that takes the clock."""
    steps = Steps(clock := Time())
    steps.run(lambda: loop(clock) or Ended())
    with steps.watching():
        step = [steps.advance() for _ in range(count)][-1]
    return step.seconds, dict(step.shape)


def learner(optimizer=torch.optim.SGD):
    model = nn.Linear(2, 1)
    return (
        model,
        optimizer(model.parameters(), lr=0.01),
        lambda: model(torch.ones(2)).square().sum(),
    )


def test_a_batch_that_is_fetched_before_the_model_is_back_in_train_mode_counts():
    def loop(clock):
        model, optimizer, loss = learner()
        loader = DataLoader(torch.ones(8, 2), 4)
        while True:
            for _ in loader:
                model.train()
                loss().backward()
                optimizer.step()
            model.eval()
            list(loader), next(iter(DataLoader(torch.ones(8, 2), 3)))

    assert steps_of(loop, count=3)[1]["samples"] == 4


def test_accumulated_batches_are_one_step():
    def loop(clock):
        _, optimizer, loss = learner()
        for i, _ in enumerate(DataLoader(torch.ones(400, 2), 4), 1):
            clock.now += 1
            loss().backward()
            if i % 3 == 0:
                optimizer.step()

    assert steps_of(loop) == (3, {"backward": 3, "batches": 3, "samples": 12, "updates": 1})


def test_a_step_of_several_batches_has_its_loaders_batch_size():
    def loop():
        critic, artist = learner(), learner()
        for i, _ in enumerate(DataLoader(torch.ones(6400, 2), 64)):
            for _, optimizer, loss in [critic] + [artist] * (i % 5 == 0):
                loss().backward()
                optimizer.step()

    (steps := Steps()).run(loop)
    with steps.watching():
        for _ in range(4):
            steps.advance()
    assert (steps.feeding.samples, steps.feeding.batch_size) == (320, 64)


def test_a_step_ends_with_the_rarest_optimizer():
    def loop(clock):
        critic, artist = learner(), learner()
        while True:
            for _, optimizer, loss in [critic] * 5 + [artist]:
                clock.now += 1
                loss().backward()
                optimizer.step()

    assert steps_of(loop) == (6, {"backward": 6, "updates": 6})


def test_an_optimizer_that_has_finished_is_not_waited_for():
    def loop(clock):
        for count, (_, optimizer, loss) in ((1, learner()), (100, learner())):
            for _ in range(count):
                clock.now += 1
                loss().backward()
                optimizer.step()

    assert steps_of(loop) == (1, {"backward": 1, "updates": 1})


def test_a_closures_passes_belong_to_its_step():
    def loop(clock):
        _, optimizer, loss = learner(lambda p, lr: torch.optim.LBFGS(p, 1e-3, max_iter=4))

        def closure():
            optimizer.zero_grad()
            (value := loss()).backward()
            return value

        while True:
            optimizer.step(closure)

    assert steps_of(loop, 3)[1] == {"backward": 4, "updates": 1}


def test_without_an_optimizer_a_gradient_for_the_loss_is_no_step():
    def loop(clock):
        x = torch.ones(2, requires_grad=True)
        while True:
            clock.now += 1
            (slope,) = torch.autograd.grad(x.sin().sum(), x, create_graph=True)
            torch.autograd.grad(slope.square().sum(), x)

    assert steps_of(loop) == (1, {"backward": 1})


@pytest.mark.parametrize(("iterations", "passes"), [(4, 4), (60, 1)])
def test_a_closures_call_is_a_step_where_one_update_holds_the_training(iterations, passes):
    def loop():
        _, optimizer, loss = learner(lambda p, lr: torch.optim.LBFGS(p, 1e-3, iterations))

        def closure():
            optimizer.zero_grad()
            (value := loss()).backward()
            return value

        while True:
            optimizer.step(closure)

    (steps := Steps(Time(), splits=True)).run(loop)
    with steps.watching():
        assert {steps.advance().number_of("backward") for _ in range(50)} - {26} == {passes}


def test_a_loop_that_ends_says_so():
    with pytest.raises(Ended):
        steps_of(lambda clock: None)


@pytest.mark.parametrize("waits", [False, True])
def test_a_timing_with_no_wait_is_found_with_both_figures(monkeypatch, waits):
    import time

    class Queue:
        """Its work takes time only when it is waited for."""

        queued = 0

        def is_capturing(self):
            return False

        def wait(self):
            clock.now, self.queued = clock.now + self.queued, 0

    def loop():
        _, optimizer, loss = learner()
        while True:
            time.perf_counter()
            loss().backward()
            clock.now, queue.queued = clock.now + 1, 9
            waits and queue.wait()
            time.perf_counter()
            optimizer.step()

    steps, queue = Steps(clock := Time()), Queue()
    monkeypatch.setattr("gradclock.devices.at", lambda place: queue)
    steps.run(loop)
    with steps.watching():
        steps.advance()
        found = unsynchronised.misreadings(steps)
    assert [(m.read_s, m.true_s, m.second[1] - m.first[1]) for m in found] == [(1, 10, 4)] * (
        not waits
    )
