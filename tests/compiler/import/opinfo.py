"""Runs the ATen operators that Koila imports over PyTorch's OpInfo samples."""

import argparse
import re
import sys
import tempfile
import warnings
import zlib
from collections import Counter
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from aten_calls import Recording, Run, record, replay
from import_client import Koila, RefusalError
from opinfo_cases import DTYPES, Case, all_opinfos, cases_of, samples_of, seed, variants_of
from opinfo_judge import Judge, Results, evaluate, is_plainly_right
from opinfo_unspecified import law_of, reference_for, unspecified

OPAQUE_SAMPLES = 3  # of a function that has no importer
MANIFEST = Path(__file__).with_name("aten_refused.txt")


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    wrong: list[str] = field(default_factory=list)
    refused: set[str] = field(default_factory=set)  # lines of the manifest
    operators: set[str] = field(default_factory=set)  # in the cases that ran


def reason_in(message: str) -> str:
    """Without the sample's own types and sizes."""
    message = re.sub(r"^the node call |\s+", " ", message.split("\n")[0])
    message = re.sub(r"\b(b?f|[iu])\d+\[[^]]*\]|\bbool\[[^]]*\]", "T", message)
    message = re.sub(r"\[[^]]*\]", "[...]", message)
    return re.sub(r"(?<![\w.])-?\d+\b", "N", message).strip()


def fault_in(name: str, case: Case, run: Run, got: Results, wanted: Results) -> str | None:
    judge = Judge(reference_for(name, case), run, wanted)
    for key, value in got.items():
        if key not in wanted and value.numel():
            return f"{key} is None in PyTorch"
    for key, value in wanted.items():
        if key not in got:
            return f"{key} is missing"
        mine = got[key]
        if (mine.shape, mine.dtype) != (value.shape, value.dtype):
            return f"{key} is {mine.dtype} {mine.shape}, not {value.dtype} {value.shape}"
        if law := law_of(name, case):
            if not law(key, got, run, case):
                return f"{key} breaks the operator's law"
            continue
        if is_plainly_right(mine, value):
            continue
        wrong = judge.wrong_elements(key, mine)
        wrong &= ~unspecified(name, key, run, mine, value)
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            return (
                f"{key}{list(at)} is {mine[at].item():.7g}, not {value[at].item():.7g}"
                f" ({judge.exact[key][at].item():.7g} in float64), with {int(wrong.sum())} of"
                f" {wrong.numel()} wrong"
            )
    return None


class Checker:
    def __init__(self, koila: Koila) -> None:
        self.koila = koila
        self.imported = set(koila.ask()["aten"])
        self.tally = Tally()

    def is_imported(self, op: str) -> bool:
        is_listed = op in self.imported or op.removesuffix("_") in self.imported
        return is_listed and not op.startswith("grid_sampler")  # opaque, but split by samples

    def recording_of(self, case: Case, whole: Recording | None) -> Recording | None:
        """A decomposed case counts only if it reaches another importer than the whole one."""
        try:
            recording = record(case.function, case.inputs, case.decomposed)
        except Exception:  # PyTorch refuses this form of the sample, or no plan could hold it
            return None
        if case.decomposed and whole:
            new = filter(self.is_imported, recording.operators - whole.operators)
            if not any(op.startswith(("_", "native_", "convolution")) for op in new):
                return None
        return recording if recording.outputs else None

    def check_case(self, name: str, case: Case, recording: Recording, chunked: bool) -> None:
        tally = self.tally
        function = reference_for(name, case)
        runs: dict[str, tuple[Run, Results]] = {}
        for variant, inputs in variants_of(case).items():
            try:
                wanted, given = evaluate(function, inputs)
            except Exception:  # PyTorch refuses these numbers
                continue
            runs[variant] = Run(inputs, given), wanted
        if not runs:
            return
        try:
            results = replay(self.koila, recording, [run for run, _ in runs.values()], chunked)
        except RefusalError as refusal:
            tally.counts["refused"] += len(runs)
            tally.refused.add(f"{name}: {reason_in(str(refusal))}")
            return
        except AssertionError as failure:
            tally.counts["wrong"] += len(runs)
            tally.wrong.append(f"{case.label}: {str(failure)[:200]}")
            return
        tally.operators |= recording.operators
        for (variant, (run, wanted)), got in zip(runs.items(), results, strict=True):
            fault = fault_in(name, case, run, got, wanted)
            tally.counts["wrong" if fault else "right"] += 1
            if fault:
                tally.wrong.append(f"{case.label}, {variant}: {fault}")

    def check(self, name: str, op: Any, most: int | None) -> None:
        """With `most`, that many samples of each type, which the name chooses."""
        for dtype in DTYPES:
            numbered = list(enumerate(samples_of(op, dtype)))
            numbered.sort(key=lambda pair: zlib.crc32(f"{name} {dtype} {pair[0]}".encode()))
            is_opaque = True
            for place, (number, sample) in enumerate(numbered[:most]):
                if is_opaque and place >= OPAQUE_SAMPLES:
                    break
                label = f"{name} #{number} {str(dtype).removeprefix('torch.')}"
                first, *others = cases_of(op, label, sample, dtype)
                whole = self.recording_of(first, None)
                if not whole:
                    continue
                if all(map(self.is_imported, whole.operators)):
                    is_opaque = False
                else:
                    # The arithmetic is LibTorch's own, and only the call is Koila's.
                    if dtype != torch.float32 or place >= OPAQUE_SAMPLES:
                        continue
                    first = replace(first, varied=False)
                    others = [each for each in others if not each.decomposed]
                for case in (first, *others):
                    seed(zlib.crc32(case.label.encode()))
                    if recording := whole if case is first else self.recording_of(case, whole):
                        self.check_case(name, case, recording, chunked=place % 8 == 1)


def run(koila: Koila, patterns: list[str], most: int | None = None) -> tuple[list[str], Tally]:
    torch.set_num_threads(1)
    checker = Checker(koila)
    opinfos = all_opinfos()
    names = [name for name in sorted(opinfos) if any(fnmatch(name, each) for each in patterns)]
    with warnings.catch_warnings(action="ignore"):
        for name in names:
            checker.check(name, opinfos[name], most)
    return names, checker.tally


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="OpInfo names, as globs")
    parser.add_argument("--most", type=int, help="samples for each operator and type")
    parser.add_argument("--update", action="store_true", help=f"rewrite {MANIFEST.name}")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        koila = Koila(Path(folder))
        names, tally = run(koila, options.patterns, options.most)
        koila.close()

    listed = set(MANIFEST.read_text().splitlines())
    covered = {line for line in listed if line.split(": ")[0] in names and not options.most}
    if options.update:
        listed = (listed - covered) | tally.refused
        MANIFEST.write_text("".join(f"{line}\n" for line in sorted(listed)))
    problems = [
        *(f"wrong: {line}" for line in tally.wrong),
        *(f"refused, and not listed: {line}" for line in sorted(tally.refused - listed)),
        *(f"listed, and not refused: {line}" for line in sorted(covered & listed - tally.refused)),
    ]
    counts = ", ".join(f"{tally.counts[kind]} {kind}" for kind in ("right", "refused", "wrong"))
    print(*problems, counts, sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
