from pathlib import Path

import pytest

from gradclock.report.pages import Page
from gradclock.report.view import View
from gradclock.results import files
from gradclock.sweeps import tracking
from support import made_up_run, mlflow_runs, mlflow_server, start


def runs_of(name):
    return mlflow_runs(f"sqlite:///{Path('mlflow.db').resolve()}", name)


def test_several_processes_create_and_write_one_new_store():
    for name in "abc":
        files.save(made_up_run([(None, {"status": "wrong"})], name="shared", id=name), Path(name))
    processes = [start("gradclock", "report", name, f"out=report-{name}") for name in "abc"]
    assert [process.wait(300) for process in processes] == [0, 0, 0]
    assert "Warning" not in Path("output.log").read_text()
    assert list(map(len, runs_of("shared"))) == [3, 3]


@pytest.mark.slow
def test_processes_that_report_one_run_to_a_server_log_it_once():
    files.save(made_up_run([(None, {"status": "wrong"})]), Path("a"))
    with mlflow_server() as address:
        words = [("gradclock", "report", "a", f"out=report-{name}") for name in "ab"]
        processes = [start(*command, MLFLOW_TRACKING_URI=address) for command in words]
        assert [process.wait(300) for process in processes] == [0, 0]
        assert list(map(len, mlflow_runs(address, "made-up"))) == [1, 1]


def test_logging_cut_short_is_never_running_and_is_finished_later(monkeypatch):
    run = made_up_run(
        [
            (0.001, {"args": '{"a@b": 2}', "batch_size": 32}),
            (None, {"method": "func", "status": "wrong", "reason": "1% off"}),
        ],
        warnings=["Threads fought."],
    )
    log_case = tracking._log_case

    def killed(client, experiment, parent, row, *rest):
        if row.case:
            raise KeyboardInterrupt
        log_case(client, experiment, parent, row, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tracking, "_log_case", killed)
        tracking.log([run], pytest.fail, {})
    assert [r.info.status for runs in runs_of("made-up") for r in runs] == ["KILLED", "FINISHED"]
    tracking.log([run], pytest.fail, {run.meta["id"]: Page(View([run]))})
    [parent], children = runs_of("made-up")
    timed, wrong = sorted(children, key=lambda child: child.data.params["method"])
    assert parent.info.status == "FINISHED"
    assert "Warning: Threads fought." in parent.data.tags["mlflow.note.content"]
    assert (timed.data.params["batch_size"], timed.data.metrics["batch_size"]) == ("32", 32)
    assert timed.data.metrics["median_s"] == run.rows[0].median_s
    assert (wrong.data.tags["reason"], "median_s" in wrong.data.metrics) == ("1% off", False)
    stored = {path.name for path in Path("mlruns").rglob("*") if path.is_file()}
    assert stored > {"cases.csv", "cases.json", "samples.csv", "run.json", "report.html"}
    assert "made-up-distributions.svg" in stored


def client():
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")


def test_an_experiment_opens_with_the_answer_and_each_method_is_a_curve():
    times = {("loop", 8): 0.8, ("loop", 64): 6.4, ("<b>", 8): 0.2, ("<b>", 64): 0.4}
    run = made_up_run([(t, {"method": m, "batch_size": b}) for (m, b), t in times.items()], noise=0)
    tracking.log([run], pytest.fail, {})
    [parent], _ = runs_of("made-up")
    history = client().get_metric_history(parent.info.run_id, "ms_model_on_cpu/loop")
    assert {m.step: m.value for m in history} == pytest.approx({8: 800, 64: 6400})
    number = parent.info.experiment_id
    note = client().get_experiment(number).tags["mlflow.note.content"]
    assert note.startswith("**For the gradient of model on cpu at batch 8, use &#60;b&#62;.**")
    assert "| loop | 64 | 6.40 s |" in note
    client().set_experiment_tag(number, "mlflow.note.content", "Mine.")
    tracking.log([made_up_run([(1, {})], id="later")], pytest.fail, {})
    assert client().get_experiment(number).tags["mlflow.note.content"] == "Mine."


@pytest.mark.parametrize("deleted", ["run", "experiment", "run, for good"])
def test_what_the_user_deleted_stays_deleted(deleted):
    old, new = (made_up_run([(1, {})], id=name) for name in ("old", "new"))
    tracking.log([old], pytest.fail, {})
    [parent], [child] = runs_of("made-up")
    if deleted == "experiment":
        client().delete_experiment(parent.info.experiment_id)
    for run in (parent, child) * (deleted != "experiment"):
        client().delete_run(run.info.run_id)
        if deleted != "run":
            client()._tracking_client.store._hard_delete_run(run.info.run_id)
    tracking.log([old, new, old], pytest.fail, {"old": Page(View([old]))})
    parents, children = runs_of("made-up")
    assert ([p.data.tags["gradclock.id"] for p in parents], len(children)) == (["new"], 1)
