"""A Piper voice speaks a long passage, in onnxruntime and in Koila: result, memory and time.

Each runs in a process of its own, whose peak resident memory is what is compared.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

PROGRAMS = Path(os.environ.get("KOILA_BIN", "build/bin"))
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCE = "ðə vˈɔɪs ɹˈiːdz ɐ lˈɔŋ pˈæsɪdʒ, ænd nˈɛvɚ hˈoʊldz mˈoːɹ ðɐn ɐ lˈɪɾəl ʌv ɪt. "  # noqa: RUF001


def passage(ids: dict[str, list[int]], sentences: int) -> dict[str, np.ndarray]:
    """As Piper spells it, with a blank after each phoneme. Both noise scales are 0."""
    tokens = [ids[each][0] for each in "_".join(f"^{SENTENCE * sentences}$")]
    return {
        "input": np.array([tokens]),
        "input_lengths": np.array([len(tokens)]),
        "scales": np.array([0, 1, 0], np.float32),
    }


def measure(*command: object) -> tuple[float, int]:
    """The best step's seconds, and the process's peak in bytes."""
    with subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE) as process:
        assert process.stdout
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{command[0]} failed")
    return min(json.loads(printed)["step_seconds"]), usage.ru_maxrss * 1024


def run_onnxruntime(model: str, folder: Path, steps: int) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    inputs = load_file(folder / "inputs.safetensors")
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        (sound,) = session.run(None, inputs)
        seconds.append(time.perf_counter() - start)
    save_file({"output/output": sound}, folder / "onnxruntime.safetensors")
    print(json.dumps({"step_seconds": seconds}))


def compare(model: str, folder: Path, arguments: argparse.Namespace) -> None:
    settings = json.loads(Path(f"{model}.json").read_text())
    inputs, plan = folder / "inputs.safetensors", folder / "plan.json"
    save_file(passage(settings["phoneme_id_map"], arguments.sentences), inputs)
    flags = ["--inference", "--device", "cpu", "--budget", arguments.budget]
    subprocess.run(
        [PROGRAMS / "koilac", model, *flags, "--example", inputs, "-o", plan], check=True
    )

    steps = ["--steps", arguments.steps]
    theirs = measure(sys.executable, __file__, "--model", model, "--onnxruntime", folder, *steps)
    files = ["--inputs", inputs, "--out", folder / "koila.safetensors"]
    ours = measure(PROGRAMS / "koila", "run", plan, *files, *steps, "--json")
    wanted, sound = (
        load_file(folder / f"{name}.safetensors")["output/output"]
        for name in ("onnxruntime", "koila")
    )
    if sound.shape != wanted.shape:
        sys.exit(f"Koila gives {sound.size} samples, and onnxruntime {wanted.size}")
    error = np.linalg.norm(sound - wanted) / np.linalg.norm(wanted)
    print(f"{sound.size / settings['audio']['sample_rate']:.0f} s of sound, off by {error:.1e}")
    for name, (seconds, peak) in {"onnxruntime": theirs, "Koila": ours}.items():
        print(f"{name:12}{seconds:7.2f} s{peak / 2**20:7.0f} MiB")
    print(f"{'ratio':12}{ours[0] / theirs[0]:7.2f}  {ours[1] / theirs[1]:7.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a voice, with its .onnx.json beside it; else LJSpeech")
    parser.add_argument("--sentences", type=int, default=16)
    parser.add_argument("--budget", default="128MiB")
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--onnxruntime", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.onnxruntime:
        run_onnxruntime(arguments.model, arguments.onnxruntime, arguments.steps)
        return
    if not arguments.model:
        from huggingface_hub import hf_hub_download

        hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")
        arguments.model = hf_hub_download("rhasspy/piper-voices", VOICE)
    with tempfile.TemporaryDirectory() as folder:
        compare(arguments.model, Path(folder), arguments)


if __name__ == "__main__":
    main()
