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

Opsets 7 to 27. An older one works if its operators have not changed since.

{onnx}

These are read through the function bodies that ONNX defines for them:

{functions}

`tests/compiler/import/onnx_refused.txt` lists each of ONNX's own node tests that is refused, with
the reason. All the others give the expected result. `RoiAlign` needs a `sampling_ratio` above 0.

### Element types

A weight of these types stays packed as in the file, and is decoded where it is read. Give an input
of one, and expect an output, in the wider type. An input is first cast to the model's type.

| In the file | Given and returned as | Works with |
|---|---|---|
| 8-bit and 4-bit floats | float32 | casts, quantisation, and operators that move elements |
| `INT4`, `INT2` | int8 | the same |
| `UINT4`, `UINT2` | uint8 | the same |
| `UINT16` | int32 | those, and arithmetic, comparisons and bits |
| `UINT32` | int64 | the same |
| `UINT64` | int64 with the same bits, so negative from 2⁶³ on | the same |

Strings and complex numbers are refused, and so are sequences and optionals as inputs or outputs.

### Quantised models

The dynamic, QDQ and QLinear forms all run. Sums of integer products are exact. A dynamic range is
the whole batch's at any chunk size, so each `DynamicQuantizeLinear` is a barrier. Products run in
float32 and integer convolutions in float64, so quantisation saves memory and not time. Quantised
weights and their scales never train. Gradients pass through a product with such a weight, but
training what comes before a quantised activation is refused.

### Empty axes

A free size can be 0 if the model concatenates an input along it, as a decoder does its key-value
cache, or if it is 0 in `--example`. Reports mark such a size with a question mark, as in `past?`.
The batch cannot be empty.

### onnxruntime's operators

These are in the domain `com.microsoft`, and give what onnxruntime gives on a CPU:

{microsoft}

`MatMulNBits` keeps its activations in their own type, whatever its `accuracy_level`, and takes no
`g_idx`.
`DynamicQuantizeLSTM` runs whole, and takes no `sequence_lens` or peepholes.

### Classical models

These are in the domain `ai.onnx.ml`, which scikit-learn's converter writes:

{ml}

Labels must be numbers. `ZipMap` gives a tensor with a column for each label. `PROBIT` and the
probabilities of `SVMClassifier` are refused.

## TorchScript and torch.export

These are ATen's names. The in-place form of each, such as `add_`, works too, and so does
`torchvision::nms`. [Limits](limits.md#what-exact-means) says how closely they match PyTorch.

{aten}
"""


def test_the_page_lists_what_the_tables_hold(koila):
    tables = koila.ask()
    tables["functions"] = sorted(set(tables["functions"]) - set(tables["onnx"]))
    for kind, domain in ("microsoft", "com.microsoft::"), ("ml", "ai.onnx.ml::"):
        tables[kind] = [x.removeprefix(domain) for x in tables["onnx"] if x.startswith(domain)]
        tables["onnx"] = [x for x in tables["onnx"] if not x.startswith(domain)]
    lists = {
        kind: textwrap.fill(", ".join(f"`{name}`" for name in names), 100)
        for kind, names in tables.items()
    }
    path = ROOT / "docs" / "operators.md"
    if os.environ.get("KOILA_UPDATE"):
        path.write_text(PAGE.format(**lists))
    assert path.read_text() == PAGE.format(**lists)
