"""Trains tiny models of transformers, timm and torchvision for a step, with koila.fit and without.

A name is a library, or a case such as transformers/llama, timm/convnext or torchvision/resnet.
"""

import argparse
import functools
import gc
import importlib
import json
import os
import random
import resource
import signal
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from verdicts import Verdict, judge

LIBRARIES = ("transformers", "timm", "torchvision")
MAX_BYTES = 8 << 30
CAUSES: dict[int, Verdict] = {signal.SIGXCPU: "timed out", signal.SIGALRM: "timed out"}


def isolated(work: Callable[[Callable[..., None]], None], seconds: int) -> dict[str, Any]:
    """What `work` reported last, in a process of its own with limits on time and memory."""
    with tempfile.TemporaryFile("w+") as reports:
        if (child := os.fork()) == 0:
            try:
                resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
                resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                signal.alarm(30 * seconds)  # a deadlock takes no processor time
                work(lambda **fields: print(json.dumps(fields), file=reports, flush=True))
                os._exit(0)
            finally:
                os._exit(1)
        _, status, usage = os.wait4(child, 0)
        reports.seek(0)
        result = {key: value for line in reports for key, value in json.loads(line).items()}
    if code := os.waitstatus_to_exitcode(status):
        result["detail"] = signal.strsignal(-code) if code < 0 else "the process failed"
        if result["verdict"] != "does not train":
            result["verdict"] = CAUSES.get(-code, "crashed")
    return result | {"seconds": round(usage.ru_utime + usage.ru_stime, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(LIBRARIES))
    parser.add_argument("--budget", default="3GiB")
    parser.add_argument("--seconds", type=int, default=60, help="of processor time for each case")
    parser.add_argument("--results", type=Path, default=os.devnull, help="JSON lines; resumes")
    parser.add_argument("--retry", action="store_true", help="the results that did not pass")
    options = parser.parse_args()
    os.environ |= {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "critical"}
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a pool of threads does not survive a fork

    cases = {}
    for name in options.names:
        library, _, family = name.partition("/")
        if library not in LIBRARIES:
            parser.error(f"{library} is not one of {', '.join(LIBRARIES)}")
        module = importlib.import_module(f"tiny_{library}")
        if family and family not in module.FAMILIES:
            parser.error(f"{library} has no family {family}")
        for each in [family] if family else module.FAMILIES:
            cases[f"{library}/{each}"] = module.candidates(each)
    gc.freeze()  # or each child copies the pages of every object

    with options.results.open("a+") as file:
        file.seek(0)
        results = {each["case"]: each for each in map(json.loads, file) if each["case"] in cases}
        done = {k for k, v in results.items() if v["verdict"] == "passed" or not options.retry}
        # Shuffled, so that a part of the sweep is a fair sample.
        for name in random.Random(0).sample(sorted(cases), len(cases)):
            if name not in done:
                work = functools.partial(judge, cases[name], options.budget)
                result = results[name] = {"case": name} | isolated(work, options.seconds)
                print(json.dumps(result), file=file, flush=True)
                print(f"{name:44} {result['verdict']:16} {result['detail']}", flush=True)

    for library in sorted({name.partition("/")[0] for name in cases}):
        counts = Counter(v["verdict"] for k, v in results.items() if k.startswith(f"{library}/"))
        print(f"{library}: {', '.join(f'{n} {verdict}' for verdict, n in counts.most_common())}")
    verdicts = Counter(each["verdict"] for each in results.values())
    trained = verdicts.total() - verdicts["does not train"]
    print(f"{verdicts['passed']} passed of the {trained} that train in PyTorch")
    sys.exit(bool(verdicts["wrong"]) or verdicts["passed"] < 0.95 * trained)


if __name__ == "__main__":
    main()
