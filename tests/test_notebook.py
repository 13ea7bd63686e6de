"""In a real Jupyter kernel."""

from jupyter_client.manager import run_kernel

from support import QUICK, TINY_MODEL


def test_a_cell_shows_a_progress_bar_and_then_the_answer_with_its_plots(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cell = f"{TINY_MODEL}\nimport gradclock\ngradclock.run(build, method='func', **{QUICK})"
    messages = []
    with run_kernel() as kernel:
        reply = kernel.execute_interactive(cell, output_hook=messages.append, timeout=300)
    assert reply["content"]["status"] == "ok", reply["content"]
    pages = [(m["msg_type"], m["content"].get("data", {}).get("text/html", "")) for m in messages]
    bars = [page for kind, page in pages if kind == "update_display_data" and "<progress" in page]
    assert len(set(bars)) > 3 and 'value="1.000"' in bars[-1]
    [result] = [page for kind, page in pages if kind == "execute_result"]
    assert "For the gradient of build" in result and 'src="data:image/svg+xml' in result
