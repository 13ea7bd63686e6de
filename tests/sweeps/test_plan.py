import codecs
from pathlib import Path

import pytest
import torch

import gradclock
from gradclock.cli import main
from gradclock.runner.workers.processes import zygote
from gradclock.sweeps.config import compose, folders, settings
from gradclock.sweeps.config.plan import Planner
from support import QUICK, TINY_MODEL

MANY = ",".join(map(str, range(1, 121)))


def plan(*words):
    [overrides] = compose.expand(words, multirun=False)
    with zygote() as parent:
        return Planner(parent).plan(settings.read(compose.job_values(compose.compose(overrides))))


@pytest.mark.parametrize("size", folders.files_of("size"))
@pytest.mark.parametrize("study", folders.files_of("study"))
def test_each_study_composes_at_each_size(study, size):
    read = settings.read(compose.job_values(compose.compose([f"study={study}", f"size={size}"])))
    assert read.study == study
    assert read.question.endswith("?")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("workload=cnnn", "Unknown workload 'cnnn'. Choices: cnn,"),
        ("workload=cnn batch_size=0", "batch_size=0 cannot be used. Choose a whole number"),
        ("workload=cnn batch_size=abc", "batch_size=abc"),
        ("workload=cnn batch_size=2.5", "batch_size=2.5"),
        ("workload=cnn batch_size=[]", "is empty"),
        ("workload=cnn batch_size=4,8", "values. For several, write 'batch_size=[4,8]'"),
        ("workload=cnn batch_size=1,024", "Write batch_size=1024."),
        ("-m workload=cnn batch_size=1,024", "Write batch_size=1024."),
        ("workload=cnn batch_size=1.000", "Write batch_size=1000."),
        ("workload=cnn batch_size=[512,1,024]", "as in 1024"),
        ("workload=cnn batch_size=[10,1.000]", "Write batch_size=1000."),
        ("workload=cnn batch_size=64,128", "batch_size=64128. For several, write"),
        ("workload=cnn seconds=0,5", "Write seconds=0.5."),
        ("-m workload=cnn seconds=0,5", "Write seconds=0.5."),
        ("workload=cnn seconds=1,5", "For one number, write seconds=1.5.\n"),
        ("workload=cnn seconds='1,5'", "Write seconds=1.5."),
        ("workload=cnn timeout=1,000", "Write timeout=1000 or timeout=1.000."),
        ("workload=cnn max_slowdown=2,5%", "write max_slowdown=2.5%."),
        ("workload=cnn +args.rate=0,1", "write +args.rate=0.1. For several"),
        ("workload=cnn +args.rate=0,001", "Write +args.rate=0.001."),
        ("workload=cnn tracking=on,off", "Give it one, or add -m"),
        ("workload=cnn batchsize=4", "Did you mean batch_size?"),
        ("workload=cnn --batch-size=4", "written as batch_size=VALUE"),
        ("workload=cnn layout=channel_last", "Did you mean channels_last?"),
        ("workload=cnn method=vmap", "vmap is for quantity=per_sample"),
        ("workload=cnn method=[backward,fnuc]", "Did you mean func?"),
        ("workload=cnn method=func_graph_compiled", "Unknown method"),
        ("workload=cnn method=vmap_math_compiled", "is for quantity=per_sample"),
        ("workload=cnn quantity=step method=resident_compiled", "Choices: dataloader, resident."),
        ("workload=cnn method=[a", "Cannot read method=[a"),
        ("workload=cnn device=tpu", "Unknown device 'tpu'"),
        ("workload=cnn device=cuda:99", "device=cuda:99 cannot be used"),
        ("workload=cnn seconds=-1", "seconds=-1"),
        ("workload=cnn workers=2", "from 5"),
        ("workload=cnn max_slowdown=5", "as in 5%"),
        ("workload=cnn out=/dev/null/x", "out=/dev/null/x cannot be written"),
        ("study=phase", "Did you mean phases?"),
        ("size=huge workload=cnn", "Unknown size 'huge'"),
        ("seconds=1", "Nothing to run"),
        ("-m workload=cnn batch_size=4,0", "batch_size=0"),
        ("-m workload=cnn method=backward,nope", "'nope'"),
        ("-m workload=cnn batch_size=range(1,200) seed=range(0,200)", "39,800 jobs"),
        ("-m workload=cnn batch_size=range(1,100000000)", "at least 1,000,000 jobs"),
        ("workload=cnn batch_size=1,2,3,4,5,6", "1,2,3,4,5,6]"),
        (
            f"workload=cnn batch_size=[{MANY}] threads=[{MANY}]",
            "14,400 cases",
        ),
    ],
    ids=lambda value: value[:40],
)
def test_bad_input_exits_2_with_one_message_and_writes_nothing(words, message, capsys):
    assert main(["run", *words.split()]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert error.count("\n") == 1
    assert not list(Path().iterdir())


def test_advice_for_one_case_names_no_list(capsys):
    assert main(["explain", "workload=cnn", "batch_size=4,8"]) == 2
    assert capsys.readouterr().err.endswith("several values. Give it one.\n")


@pytest.mark.parametrize("command", ["run", "explain", "compare", "check"])
@pytest.mark.parametrize("flag", ["--cfg", "--cfg job", "--cfg=job", "-c all"])
def test_cfg_shows_the_override_after_it_and_runs_nothing(command, flag, capsys):
    assert main([command, *flag.split(), "seconds=7"]) == 0
    assert "\nseconds: 7\n" in capsys.readouterr().out
    assert not list(Path().iterdir())


def test_cfg_shows_each_job_of_a_sweep(capsys):
    assert main(["run", "-m", "--cfg", "batch_size=100,200"]) == 0
    assert capsys.readouterr().out.count("\nbatch_size: ") == 2


def test_other_spellings_do_what_was_meant():
    words = (
        "workload=CNN device=[CPU,gpu,CUDA] layout=channels-last batch_size=1_0 method=Forward-Mode"
    )
    cases = [entry.case for entry in plan(*words.split()).cases]
    assert [case.device for case in cases] == ["cpu", "cuda"]
    assert {(c.layout, c.batch_size, c.method) for c in cases} == {
        ("channels_last", 10, "forward_mode")
    }


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_an_error_alone_and_skipped_in_a_list():
    with pytest.raises(gradclock.BadInput, match="device=cuda cannot be used.*Choices: cpu"):
        gradclock.run(workload="small_mlp", device="cuda")
    result = gradclock.run(workload="small_mlp", device=["cpu", "cuda"], method="backward", **QUICK)
    assert list(result.cases.status) == ["ok", "skipped"]


def test_default_methods_need_no_compiler_and_all_adds_the_compiled_ones():
    usual = [entry.case.method for entry in plan("workload=linear").cases]
    assert usual == ["backward", "autograd", "func", "microbatch", "forward_mode", "manual"]
    every = {entry.case.method for entry in plan("workload=linear", "method=all").cases}
    assert every - set(usual) == {"autograd_compiled", "func_compiled", "torch_compile"}


def test_any_method_takes_the_suffixes():
    names = "manual_compiled", "func_graph", "microbatch_16-compiled"
    found = [case.method for case in plan("workload=linear", f"method=[{','.join(names)}]").cases]
    assert [(m.base, m.compile, m.graph, m.options) for m in found] == [
        ("manual", True, False, {}),
        ("func", False, True, {}),
        ("microbatch", True, False, {"parts": 16}),
    ]


def test_a_lone_case_gets_the_defaults_as_its_baseline_and_per_sample_a_yardstick():
    entries = plan(
        "workload=small_mlp", "quantity=per_sample", "method=vmap", "layout=strided"
    ).cases
    assert [(e.case.method, e.case.layout, e.role) for e in entries] == [
        ("loop", "as_built", "default"),
        ("vmap", "strided", "case"),
        ("backward", "as_built", "yardstick"),
    ]


def test_a_comparison_is_one_workload_and_batch_size():
    made = plan(
        "workload=transformer",
        "batch_size=[2,4]",
        "method=func",
        "threads=[1,2]",
        "+args.depth=[1,2]",
    )
    assert [len(comparison.cases) for comparison in made.comparisons] == [4, 4]
    assert [entry.group for entry in made.cases] == [0] * 4 + [1] * 4


def test_a_study_may_give_each_set_of_arguments_its_own_baseline():
    made = plan("study=second_order", "device=cpu")
    jacobians = [entry for entry in made.cases if entry.case.quantity == "jacobian"]
    shapes = {entry.case.args for entry in jacobians}
    assert len({(entry.case.args, entry.group) for entry in jacobians}) == len(shapes) == 5
    assert len({entry.group for entry in jacobians}) == 5


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())


def test_a_local_conf_wins_only_if_it_is_ours_and_may_come_from_windows():
    write("conf/size/default.yaml", "# @package _global_\nsize: {name: default, seconds: 7}\n")
    assert plan("workload=small_mlp").settings.sampling.seconds != 7
    write("conf/gradclock.yaml", "seed: 3\n")
    read = plan("workload=small_mlp").settings
    assert (read.sampling.seconds, read.seed) == (7, 3)


def test_a_method_takes_one_definition_and_one_file():
    write("conf/gradclock.yaml", "")
    write("conf/method/twice.yaml", "target: mine.py:twice\nquantities: [gradient]\n")
    write("conf/workload/tiny.yaml", "target: model.py:build\n")
    write("model.py", TINY_MODEL)
    write(
        "mine.py",
        "import torch\n"
        "def twice(problem):\n"
        "    weights = list(problem.trainable().values())\n"
        "    grad = lambda x, y: torch.autograd.grad(2 * problem.loss(x, y), weights)\n"
        "    return lambda x, y: [g / 2 for g in grad(x, y)]\n",
    )
    cases = gradclock.run(workload="tiny", method="twice", **QUICK).cases
    assert list(zip(cases.method, cases.status, strict=True)) == [
        ("backward", "ok"),
        ("twice", "ok"),
    ]
