"""Data as people have it gives the result of the clean file, in both commands."""

import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

RANDOM = np.random.default_rng(0)
X = RANDOM.integers(4, size=(24, 2, 3)).astype(np.float32)  # which every type holds exactly
TARGET = RANDOM.integers(5, size=24)
COMMANDS = {
    "run": ("koila run plan --out result", "--inputs"),
    "train": ("koila train plan --batch 7 --checkpoint result", "--data"),
}


def command(name, *sources):
    start, option = COMMANDS[name]
    return " ".join([start, *(f"{option} {source}" for source in sources)])


def result_of(shell, name, *sources):
    shell.run(command(name, *sources))
    result = load_file(shell / "result")
    (shell / "result").unlink()
    return result


@pytest.fixture(scope="module")
def compiled(module_shell):
    shell = module_shell
    shell.export(nn.Sequential(nn.Flatten(), nn.Linear(6, 5)), torch.tensor(X))
    shell.run("koilac model.onnx --loss cross-entropy --device cpu --budget 8MiB -o plan")
    shell.save("clean", x=torch.tensor(X), target=torch.tensor(TARGET))
    return shell, {name: result_of(shell, name, "clean") for name in COMMANDS}


@pytest.fixture
def planned(compiled, shell, monkeypatch):
    for name in ("plan", "plan.weights.safetensors"):
        (shell / name).symlink_to(compiled[0] / name)
    monkeypatch.chdir(shell.folder)
    return shell


def npy(x=X, target=TARGET):
    np.save("x.npy", x)
    np.save("labels.npy", target)
    return "x.npy", "target=labels.npy"


def npz(save):
    save("data.npz", x=np.asfortranarray(X), target=TARGET[:, None], names=np.array(["a", None]))
    return ["data.npz"]


class Dangerous:
    def __reduce__(self):
        return open, ("made by the pickle", "w")


def saved(protocol):
    wide = torch.zeros(3, 30, 4)
    wide[:, 5:29, ::2] = torch.tensor(X).permute(2, 0, 1)
    data = OrderedDict(x=nn.Parameter(wide[:, 5:29, ::2].permute(1, 2, 0)))
    data["about"] = [Dangerous(), {1, 2.5}, b"bytes", -(2**70), np.ones(2), None]
    data["target"] = torch.tensor(TARGET).to(torch.uint16)
    torch.save(data, "data.pt", pickle_protocol=protocol)
    return ["data.pt"]


def lone_tensors():
    torch.save(torch.tensor(X).bfloat16(), "x.pt")
    save_file({"y": torch.tensor(TARGET).to(torch.uint32)}, "y.safetensors")
    return "x.pt", "target=y.safetensors"


def shards():
    np.savez("b.npz", x=X[:5], target=TARGET[:5].astype(np.int8))
    torch.save({"x": torch.tensor(X[5:5]), "target": torch.tensor(TARGET[5:5])}, "empty.pt")
    save_file({"x": torch.tensor(X[5:]), "target": torch.tensor(TARGET[5:]).int()}, "a")
    return "b.npz", "empty.pt", "a"


def folder(x, target):
    for row in range(12):
        for pattern, array in ((x, X), (target, TARGET)):
            path = Path("set", pattern.format(row))
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, array[2 * row : 2 * row + 2])
    Path("set/README").write_text("not data")
    Path("set/._x_0.npy").write_text("not data")
    return ["set"]


FORMS = {
    "big-endian Fortran": lambda: npy(np.asfortranarray(X.astype(">f8")), TARGET.astype(">i2")),
    "unsigned": lambda: npy(X.astype(">u2"), TARGET.astype(np.uint64)),
    "floats": lambda: npy(X.astype(np.longdouble), TARGET[:, None].astype(np.float16)),
    "npz": lambda: npz(np.savez),
    "compressed": lambda: npz(np.savez_compressed),
    "torch.save": lambda: saved(2),
    "protocol 5": lambda: saved(5),
    "lone tensors": lone_tensors,
    "shards": shards,
    "numbered files": lambda: folder("x_{}.npy", "target{}.npy"),
    "a folder each": lambda: folder("x/{}.npy", "target/part-{}.npy"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_files_result(compiled, planned, form):
    sources = FORMS[form]()
    for name, wanted in compiled[1].items():
        torch.testing.assert_close(result_of(planned, name, *sources), wanted, rtol=0, atol=0)
    assert not (planned / "made by the pickle").exists()


def test_arrays_of_many_tiles_and_pieces_are_unpacked(shell):
    x = np.arange(1501 * 3 * 1100, dtype=np.float32).reshape(1501, 3, 1100)
    shell.export(nn.Identity(), torch.tensor(x[:2]))
    shell.run("koilac model.onnx --inference --device cpu --budget 64MiB -o plan")
    with (
        zipfile.ZipFile(shell / "x.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("x.npy", "w") as member,
    ):
        np.save(member, np.asfortranarray(x))
    assert result_of(shell, "run", "x.npz")["output/logits"].equal(torch.tensor(x))


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize(
    ("label", "text"),
    [
        (np.float32(2.5), "2.5"),
        (np.float64("nan"), "nan"),
        (np.float64(1e30), "1e+30"),
        (np.uint64(2**63), "9.223372036854775"),
        (np.uint8(5), "5"),
    ],
)
def test_a_bad_label_is_named_with_its_row(planned, name, label, text):
    target = TARGET.astype(label.dtype)
    target[17] = label
    np.savez("first.npz", x=X[:10], target=target[:10])
    np.savez("second.npz", x=X[10:], target=target[10:])
    words = f"'target' has {text}", "in row 7 of second.npz"
    planned.refuse(command(name, "first.npz", "second.npz"), *words)


def test_files_that_would_be_misread_are_refused(planned):
    def refuse(sources, *words):
        planned.refuse(command("train", *sources), *words)

    np.savez("a.npz", x=X[:10], target=TARGET[:9])
    np.savez("b.npz", x=X[10:], target=TARGET[9:])
    refuse(["a.npz", "b.npz"], "10 samples in a.npz", "9 in a.npz")
    np.savez("a.npz", x=X[:10, :1], target=TARGET[:10])
    refuse(["a.npz", "b.npz"], "[10, 1, 3] in a.npz", "[14, 2, 3] in b.npz")
    refuse(["x=a.npz"], "several arrays")
    for save in (np.savez, np.savez_compressed):
        save("a.npz", x=X, target=TARGET)
        whole = bytearray(Path("a.npz").read_bytes())
        whole[190] ^= 1
        Path("a.npz").write_bytes(whole)
        refuse(["a.npz"], "'x' from a.npz", "damaged")
    Path("a.npz").write_bytes(whole[:-30])
    refuse(["a.npz"], "a.npz", "cut short")
    x = torch.tensor(X)
    for bad in (x._neg_view(), x.to_sparse(), x.cfloat(), X):
        torch.save({"x": bad, "target": torch.tensor(TARGET)}, "data.pt")
        refuse(["data.pt"], "'x' from data.pt", "not a plain")
    torch.save((x, x), "data.pt")
    refuse(["data.pt"], "Save a dictionary")
    torch.save({"x": x}, "data.pt", _use_new_zipfile_serialization=False)
    refuse(["data.pt"], "never read")


@pytest.mark.parametrize(
    ("inputs", "targets"),
    [
        ("0 1", "0 2"),
        ("0-of-3 1-of-3", "0-of-3 2-of-3"),
        ("a-of-b1 a-of-b3", "1 2"),
        ("cat dog", "dog emu"),
    ],
)
def test_shards_whose_names_disagree_are_refused(planned, inputs, targets):
    for name, array, stems in (("x", X, inputs), ("target", TARGET, targets)):
        (planned / "data" / name).mkdir(parents=True)
        for stem in stems.split():
            np.save(planned / "data" / name / stem, array)
    planned.refuse(command("train", "data"), "would be paired with")


@pytest.mark.parametrize("name", COMMANDS)
def test_shards_whose_lengths_disagree_are_refused(planned, name):
    (planned / "data").mkdir()
    arrays = {"x_0": X[:3], "x_1": X[3:], "target_0": TARGET[:5], "target_1": TARGET[5:]}
    for stem, array in arrays.items():
        np.save(planned / "data" / stem, array)
    planned.refuse(command(name, "data"), "x_0.npy", "target_0.npy")


def test_samples_are_never_drawn_along_time(shell):
    x = torch.randn(4, 4, 3)
    shell.export(nn.Linear(3, 3), x, dynamic_axes={"x": {0: "time", 1: "batch"}})
    shell.run("koilac model.onnx --loss mse --device cpu --budget 8MiB -o plan")
    shell.save("first", x=x, target=x.clone())
    shell.save("second", x=x, target=x.clone())
    assert result_of(shell, "run", "first")
    shell.refuse(command("train", "first"), "batch on axis 1")
    shell.refuse(command("run", "first", "second"), "batch on axis 1")


def test_a_folder_that_links_to_itself_is_refused(planned):
    (planned / "data").mkdir()
    for name in "ab":
        (planned / "data" / name).symlink_to(".")
    planned.refuse(command("run", "data"), "more than once")


def test_a_number_too_large_for_a_floating_input_is_refused_with_its_row(planned):
    x = X.astype(np.float64)
    x[5, 1, 2] = 1e300
    np.savez("data", x=x, target=TARGET)
    planned.refuse(command("run", "data.npz"), "row 5", "numbers that fit f32")
