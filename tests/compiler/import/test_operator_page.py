"""docs/operators.md is made from the importers' tables. KOILA_UPDATE=1 writes it anew."""

import os
import textwrap

from import_client import ROOT

PAGE = """# Operators

These lists are made from the importers' tables by `tests/compiler/import/test_operator_page.py`.
Any other pure ATen function is [opaque](exporting.md#opaque-operators). A file that needs anything
else is refused, with all such operators in one message, and so is an attribute that an importer
does not know. [Exporting](exporting.md) has the limits on types, sizes and control flow.

## ONNX

Opsets 7 to 27.

{onnx}

These are read through the function bodies that ONNX defines for them:

{functions}

`tests/compiler/import/onnx_refused.txt` lists each of ONNX's own node tests that is refused, with
the reason. All the others give the expected result.

## TorchScript and torch.export

These are ATen's names. The in-place form of each, such as `add_`, works too, and so does
`torchvision::nms`. [Limits](limits.md#what-exact-means) says how closely they match PyTorch.

{aten}
"""


def test_the_page_lists_what_the_tables_hold(koila):
    tables = koila.ask()
    tables["functions"] = sorted(set(tables["functions"]) - set(tables["onnx"]))
    lists = {
        kind: textwrap.fill(", ".join(f"`{name}`" for name in names), 100)
        for kind, names in tables.items()
    }
    path = ROOT / "docs" / "operators.md"
    if os.environ.get("KOILA_UPDATE"):
        path.write_text(PAGE.format(**lists))
    assert path.read_text() == PAGE.format(**lists)
