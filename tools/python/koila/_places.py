"""Finds the line of the user's code that a message is about."""

import contextlib
import inspect
import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.fx.traceback import annotate, preserve_node_meta

NOT_THE_USERS = (
    f"{Path(torch.__file__).parent}/",
    f"{Path(__file__).parent}/",
    contextlib.__file__,
    "<frozen",
)

Place = tuple[str, int, str]  # a file, a line and a function


def _innermost(frames: Iterable[tuple[FrameType, int]]) -> Place | None:
    for frame, line in frames:
        file = frame.f_code.co_filename
        generated = file == "<string>" and frame.f_globals.get("__name__") != "__main__"
        if not generated and not file.startswith(NOT_THE_USERS):
            return file, line, frame.f_code.co_name
    return None


def _here() -> Place | None:
    return _innermost(traceback.walk_stack(inspect.currentframe()))


def _text(place: Place | None) -> str:
    return traceback.format_list([traceback.FrameSummary(*place)])[0].rstrip() if place else ""


def current_place() -> str:
    return _text(_here())


def place_of_error(error: BaseException) -> str:
    return _text(_innermost(reversed(list(traceback.walk_tb(error.__traceback__)))))


def place_of_function(function: Callable[..., Any]) -> str:
    code = inspect.unwrap(function).__code__
    return _text((code.co_filename, code.co_firstlineno, code.co_name))


@contextlib.contextmanager
def marking_nodes(**marks: object) -> Iterator[None]:
    """Nodes remember the present line. torch.export's own record skips all but `forward`."""
    with preserve_node_meta(), annotate({"place": _here(), **marks}):
        yield


def place_of_refusal(message: str, program: torch.fx.GraphModule) -> str:
    """The line of the first node that the compiler's message names, or else of its operator."""
    graphs = (each.graph for each in program.modules() if isinstance(each, torch.fx.GraphModule))
    nodes = [node for graph in graphs for node in graph.nodes if node.op == "call_function"]
    names = re.findall(r"(?:node |at |/)(\w+)(?![\w./])", message)
    operators = {name.replace("::", ".") for name in re.findall(r"\w+::\w+", message)}
    named = [node for node in nodes if node.name in names]
    named += (node for node in nodes if str(node.target).rpartition(".")[0] in operators)
    return _text(named[0].meta.get("custom", {}).get("place") if named else None)
