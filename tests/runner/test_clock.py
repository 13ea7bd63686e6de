import pytest
import torch

from gradclock import devices
from gradclock.runner.clock import Clock


class FakeDevice:
    """Launching costs the host 1 s. The work runs behind it, and only a wait catches up."""

    def __init__(self):
        self.time = self.busy_until = 0.0
        self.clock = Clock(self.wait, lambda: self.time)

    def launch(self, seconds=10.0):
        self.time += 1
        self.busy_until = max(self.busy_until, self.time) + seconds

    def wait(self):
        self.time = max(self.time, self.busy_until)

    def step(self):
        self.launch(10)
        yield "forward"
        self.launch(20)
        yield "backward"


def test_the_clock_waits_before_it_stops():
    device = FakeDevice()
    assert device.clock.block(device.launch, calls=4) == (1 + 4 * 10) / 4


def test_the_clock_waits_before_it_starts():
    device = FakeDevice()
    device.launch(1000)
    assert device.clock.block(device.launch) == 11


def test_phases_wait_before_the_first_and_after_each():
    device = FakeDevice()
    device.launch(1000)
    assert device.clock.phases(device.step, calls=2) == {"forward": 11, "backward": 21}


def test_a_timer_that_does_not_wait_charges_the_work_to_what_follows():
    device = FakeDevice()
    assert device.clock.phases(device.step, waiting=False) == {
        "forward": 1,
        "backward": 1,
        "rest": 29,
    }


def test_calibration_leaves_out_a_slow_start():
    device, costs = FakeDevice(), iter([50.0] + [10.0] * 100)
    assert device.clock.calibrate(lambda: device.launch(next(costs)), block_s=80) == 81 / 8


def test_calibration_leaves_out_a_block_that_was_held_up():
    device, costs = FakeDevice(), iter([500.0, 10.0, 300.0])
    assert device.clock.calibrate(lambda: device.launch(next(costs)), block_s=80) == 11


def test_a_long_call_is_calibrated_once():
    device = FakeDevice()
    assert device.clock.calibrate(lambda: device.launch(1000), block_s=80) == device.time == 1001


@pytest.mark.parametrize(
    ("preempted", "kept"), [([], [1]), ([1, 2], [1, 2, 3]), ([2], [1]), (range(9), [1, 2, 3, 4])]
)
def test_a_preempted_block_is_taken_again_a_few_times(preempted, kept):
    taken = []

    def take():
        taken.append(len(taken) + 1)
        return taken[-1]

    clock = Clock(int, preemptions=lambda: sum(block in preempted for block in taken))
    assert clock.unpreempted(take, tries=4) == kept


def test_a_series_keeps_slow_calls_and_drops_the_wait_for_a_core():
    device, costs = FakeDevice(), iter([10.0, 100.0, 60.0])
    queued = iter([0, 0, 0, 0, 0, 50])
    clock = Clock(device.wait, lambda: device.time, queued=lambda: next(queued))
    assert clock.series(lambda: device.launch(next(costs)), calls=1, blocks=3) == [11, 101, 11]


@pytest.mark.gpu
def test_the_clock_agrees_with_cuda_events():
    def kernel():
        torch.cuda._sleep(100_000_000)

    kernel()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    kernel()
    stop.record()
    stop.synchronize()
    kernel()  # still running when the clock is asked to start
    seconds = Clock(devices.named("cuda").wait).block(kernel, calls=2)
    assert seconds == pytest.approx(start.elapsed_time(stop) / 1000, rel=0.1)
