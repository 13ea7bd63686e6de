import codecs
import os
import re
from pathlib import Path

import pytest

import gradclock
from gradclock import BadInput
from gradclock.results import files
from gradclock.results.journal import Journal, Measured, discard
from support import made_up_run, table

OUT = Path("out")
TEXT = '=1+1, "é"\nNA'


@pytest.fixture
def run():
    failed = {"method": "'mine", "status": "crashed", "reason": TEXT}
    made = made_up_run([(0.00123456789, {}), (None, failed), (0.002, {"method": "func"})])
    files.save(made, OUT)
    return made


def rewrite(name, change):
    (OUT / name).write_bytes(change((OUT / name).read_bytes()))


def test_a_run_reads_back_the_same(run):
    [loaded] = files.load(OUT)
    assert (loaded.rows, loaded.samples) == (run.rows, run.samples)
    assert loaded.meta["format"] == 1


def test_the_columns_start_as_promised_and_text_is_never_a_formula(run):
    rows = table(OUT / "cases.csv")
    assert ",".join(rows[0]).startswith(
        "study,job,machine,workload,quantity,method,device,batch_size,layout,precision,threads,"
        "status,reason,median_s,ratio,ratio_low,ratio_high,verdict,samples_per_s,first_call_s,"
        "convert_s,peak_bytes,allocations,rel_error,data_s,transfer_s,forward_s,backward_s,optimizer_s"
    )
    assert (rows[1]["reason"], rows[1]["median_s"]) == ("'" + TEXT, "")


def test_files_saved_again_on_windows_read_the_same(run):
    for name in ("cases.csv", "samples.csv", "run.json"):
        rewrite(name, lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n") + b"\r\n")
    assert files.load(OUT)[0].rows == run.rows


def test_padded_cells_read_as_they_were_written(run):
    run.rows[0].workload = " model"
    files.save(run, OUT)
    rewrite(
        "cases.csv", lambda d: d.replace(b",gradient,", b", gradient ,").replace(b",ok", b", ok")
    )
    rewrite("samples.csv", lambda d: d.replace(b",", b" ,\t"))
    [loaded] = files.load(OUT)
    assert (loaded.rows, loaded.samples) == (run.rows, run.samples)


def test_a_result_without_the_record_of_a_method_still_gives_its_report(run):
    del run.meta["methods"]["func"]
    files.save(run, OUT)
    assert "func" in (gradclock.load(OUT).save("again") / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("run.json", lambda d: d.replace(b'"format": 1', b'"format": 2'), "has format 2"),
        ("run.json", lambda d: d[:200], "cut short"),
        ("cases.csv", lambda d: d[:-3], "cut short"),
        ("cases.csv", lambda d: d.replace(b"func", b"Func"), "changed"),
        ("cases.csv", lambda d: b"", "cut short"),
        ("samples.csv", lambda d: d[:-12], "cut short"),
        ("samples.csv", lambda d: b"".join(d.splitlines(True)[:-1]), "cut short"),
        ("samples.csv", lambda d: d.replace(b",", b";").replace(b".", b","), "semicolons"),
        ("samples.csv", lambda d: re.sub(rb"0\.(\d+)", rb'"0,\1"', d), "decimal"),
        ("samples.csv", lambda d: d.replace(b".", b","), "decimal commas"),
        ("samples.csv", lambda d: re.sub(rb"(\.\d{4})\d+", rb"\1", d), "rounded"),
        ("cases.csv", lambda d: d.decode().encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_damaged_file_is_refused_by_name(run, name, change, cause):
    rewrite(name, change)
    with pytest.raises(BadInput, match=f"{name}.*{cause}"):
        files.load(OUT)


def test_other_peoples_files_are_never_replaced(run):
    (OUT / "notes.txt").write_text("mine")
    files.claim(OUT)
    (OUT / "report.html").write_text("mine")
    with pytest.raises(BadInput, match="report.html"):
        files.claim(OUT)
    files.save(run, OUT)
    with pytest.raises(BadInput, match="report.html"):
        files.save(run, OUT, "<p>report</p>")
    assert (OUT / "report.html").read_text() == (OUT / "notes.txt").read_text() == "mine"


def test_an_earlier_runs_report_does_not_outlive_it(run):
    files.save(run, OUT, "<p>old</p>")
    files.save(run, OUT)
    assert not (OUT / "report.html").exists()


@pytest.mark.parametrize("renames", range(4))
def test_a_save_cut_short_leaves_a_folder_that_the_same_command_may_use(run, renames, monkeypatch):
    left, replace = iter(range(renames)), os.replace

    def killed(*paths):
        if next(left, None) is None:
            raise KeyboardInterrupt
        replace(*paths)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", killed)
        files.save(run, Path("new"), "<p>report</p>")
    files.claim(Path("new"))
    files.save(run, Path("new"))
    assert files.load(Path("new"))[0].rows == run.rows


def test_a_sweep_that_a_later_one_half_replaced_is_refused():
    runs = [made_up_run([(0.001, {})], job=job, id=f"old-{job}") for job in range(2)]
    for job, old in enumerate(runs):
        files.save(old, OUT / str(job))
    files.save_sweep(OUT, runs, 2)
    assert len(files.load(OUT)) == 2
    files.save(made_up_run([(0.002, {})], id="new"), OUT / "0")
    with pytest.raises(BadInput, match="out/0 holds a later run"):
        files.load(OUT)


def test_a_job_that_outlived_its_sweep_adds_nothing_to_the_next(run):
    old, new = Journal(Path("journal"), "a"), Journal(Path("journal"), "b")
    old.write(0, Measured(run.rows, run.samples))
    assert new.read(0) is None


def test_a_journal_serves_only_its_own_fingerprint(run):
    measured = Measured(run.rows, run.samples, ["careful"])
    Journal(Path("journal"), "a").write(3, measured)
    assert Journal(Path("journal"), "a").read(3) == measured
    assert Journal(Path("journal"), "b").read(3) is None
    discard(Path("journal"))
    assert not Path("journal").exists()
