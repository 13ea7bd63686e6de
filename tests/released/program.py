"""Uses the whole public API and every flag of commit b987aa8, and must keep working unchanged.

It runs in an empty folder, and leaves a result of each kind in `stored/`.
"""

import contextlib
import io
import json
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradclock
from gradclock.cli import main

QUICK = {"seconds": 0.01, "workers": 5, "threads": 1}
WORDS = [f"{key}={value}" for key, value in QUICK.items()]
MODEL = """\
import torch
from torch import nn


class Frames(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        return sum(hidden[:, t].tanh() for t in range(x.shape[1]))


class Whole(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh().sum(1)


def build(batch_size=4, steps=16, kind=Frames):
    return kind(3, 2), torch.randn(batch_size, steps, 3), torch.randn(batch_size, 2), nn.MSELoss()


def fixed(batch_size=4):
    return build(batch_size, kind=Whole)
"""


def command(line, *more, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*line.split(), *more]) == status, line
    return printed.getvalue()


def use_the_commands():
    Path("model.py").write_text(MODEL)
    for line in ("-h", "--help", "help", "run --help"):
        assert "gradclock run" in command(line)
    assert command("--version") == f"gradclock {gradclock.__version__}\n"
    for flag in ("-c job", "--cfg job"):
        assert "\nseed: 3\n" in command(f"run seed=3 {flag}")
    command(
        "run model.py:build quantity=per_sample method=[loop,vmap] device=[cpu,cuda:7] "
        "batch_size=3 layout=contiguous precision=as_built +args.steps=2 seed=1 timeout=100 "
        "compile_timeout=500 phases=true name=mine tracking=off report=on out=stored/run",
        *WORDS,
    )
    sweep = "model.py:build method=backward batch_size=2,3 tracking=off report=off"
    command(f"run -m {sweep} out=stored/sweep", *WORDS)
    assert command(f"run --multirun {sweep} batch_size=0", status=2) == ""
    command("run study=batching size=smoke tracking=off report=off out=study")
    command("explain model.py:build +args.steps=200 tracking=off out=stored/explain", *WORDS)
    sides = "model.py:build model.py:fixed max_slowdown=1e9% tracking=off"
    command(f"compare {sides} out=stored/compare", *WORDS)
    assert "identical work" in command("check out=stored/check", *WORDS)
    command("report stored/run stored/sweep out=pages tracking=off")
    assert Path("pages/index.html").exists()
    command("machine out=machine.json")
    assert json.loads(command("machine")) == json.loads(Path("machine.json").read_text())
    command("init project model.py:build")
    assert Path("project/dvc.yaml").exists()


def by_hand(model, inputs, targets):
    residual = 2 * (model(inputs).detach() - targets) / targets.numel()
    return {"weight": residual.T @ inputs, "bias": residual.sum(0)}


def build(batch_size=4):
    x, y = torch.randn(8, 3), torch.randn(8, 1)
    return gradclock.Workload(
        model=nn.Linear(3, 1),
        inputs=x[:batch_size],
        targets=y[:batch_size],
        loss_fn=nn.MSELoss(),
        methods={"manual": by_hand},
        optimizer=torch.optim.Adam,
        loader=lambda size: DataLoader(TensorDataset(x, y), size),
    )


def use_the_results():
    result = gradclock.run(build=build, method=["backward", "manual"], **QUICK)
    assert isinstance(result, gradclock.Result)
    assert list(result.cases.status) == ["ok", "ok"]
    assert {"case", "phase", "worker", "round", "calls", "seconds"} <= set(result.samples)
    assert isinstance(result.warnings, list)
    assert result.answer in repr(result)
    assert "<table>" in result._repr_html_()
    assert gradclock.load(folder=result.save(folder="saved")).answer == result.answer
    assert gradclock.run(build, quantity="step", **QUICK).cases.optimizer_s.notna().all()
    explained = gradclock.explain(build="model.py:build", args={"steps": 200}, **QUICK)
    assert all(f.cause and f["line"] for f in explained.findings)
    assert {6, 7, 8} & {line.line for line in explained.lines}
    assert gradclock.compare(before=build, after=build, max_slowdown="1e9%", **QUICK).passed


def raises(kind, call):
    try:
        call()
    except kind:
        return True
    return False


def use_the_functions():
    work = build()
    model, loss_fn, x, y = work.model, work.loss_fn, work.inputs, work.targets
    whole = by_hand(model, x, y)
    for method in ("auto", "loop", "vmap", "vmap_chunked", "layerwise"):
        rows = gradclock.per_sample(model=model, loss_fn=loss_fn, method=method, reuse_buffers=True)
        each = rows(inputs=x, targets=y)
        torch.testing.assert_close({name: g.mean(0) for name, g in each.items()}, whole)
        assert (rows.method, rows.refusals) == (method.replace("auto", "layerwise"), {})
    norms = gradclock.per_sample_norm(model, loss_fn, "ghost", False)(x, y)
    torch.testing.assert_close(
        norms, torch.cat([each["weight"][:, 0], each["bias"]], 1).norm(dim=1)
    )
    for method in ("backward", "autograd", "func", "microbatch", "forward_mode"):
        torch.testing.assert_close(gradclock.gradient(model, loss_fn, method)(x, y), whole)
        by_input = gradclock.input_gradient(model, loss_fn, method)(x, y)["input 0"]
        torch.testing.assert_close(by_input, (model(x) - y) / 2 @ model.weight)
    coupled = gradclock.per_sample(nn.Sequential(model, nn.BatchNorm1d(1)), loss_fn)
    assert raises(gradclock.Unsupported, lambda: coupled(x, y))
    assert raises(gradclock.BadInput, lambda: gradclock.gradient(model, loss_fn, "none"))
    with gradclock.forbid_scalar_reads():
        assert raises(gradclock.ScalarReadError, x[0, 0].item)


if __name__ == "__main__":
    use_the_commands()
    use_the_results()
    use_the_functions()
