"""The notebooks in models run as they are."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest
from huggingface_hub import snapshot_download

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("path", sorted(ROOT.glob("models/*.ipynb")), ids=lambda path: path.stem)
def test_it_fails_without_the_line_and_trains_with_it(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    source = "\n".join(cell.source for cell in notebook.cells)
    for name in re.findall(r'NAME = "(.+)"', source):
        snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # or TRL reports its use
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "build/python"))
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # each thread takes some of the limited memory
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    *_, without, fitted, plan = [cell.outputs for cell in notebook.cells if "outputs" in cell]
    printed = ["".join(each.get("text", "") for each in cell) for cell in (without, fitted)]
    assert re.search("Out of memory: .*allocate", printed[0])
    losses = [float(loss) for loss in re.findall(r"^loss (.+)", printed[1], re.M)]
    assert losses and losses == sorted(losses, reverse=True) and 0 < losses[-1] < 20
    assert "<iframe" in plan[0].data["text/html"]
