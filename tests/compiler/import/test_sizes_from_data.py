"""Sizes, branches and loops that an ONNX model works out from its data, against onnxruntime."""

import json
import subprocess

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from import_client import SERVER, RefusalError
from safetensors.torch import save_file
from torch import nn, tensor
from torch_formats import check_step, save


def written(folder, text):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {text}')
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def serves(koila, path, *batches, **options):
    """All of them run in a plan for the first. Returns the last step."""
    example = path.with_name("example.safetensors")
    save_file(batches[0], example)
    session = onnxruntime.InferenceSession(path)
    for inputs in batches:
        step = koila.run(path, inputs, inference=True, example=example, **options)
        values = session.run(None, {name: x.numpy() for name, x in inputs.items()})
        for output, wanted in zip(session.get_outputs(), values, strict=True):
            got = step.tensors[f"output/{output.name}"]
            torch.testing.assert_close(got, torch.from_numpy(wanted), rtol=1e-4, atol=1e-5)
    return step


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Speech(nn.Module):
    """Repeats each token for as many frames as it predicts, and makes 8 samples of each frame."""

    def __init__(self):
        super().__init__()
        self.duration = nn.Linear(4, 1)
        self.decode = nn.Sequential(
            nn.ConvTranspose1d(4, 32, 16, 8, 4), nn.Tanh(), nn.Conv1d(32, 1, 3, padding=1)
        )

    def forward(self, x):
        rates = self.duration(x).exp()
        durations = (8 * rates).ceil()
        frames, ends = torch.arange(durations.sum(1).max().long()), durations.cumsum(1)
        alignment = ((ends - durations <= frames) & (frames < ends)).float()
        sound = self.decode(x.transpose(1, 2) @ alignment)
        return {"sound": sound, "loss": sound.square().mean() + rates.mean()}


def test_a_predicted_length_is_taken_in_chunks(koila, tmp_path):
    inputs = {"x": torch.randn(1, 5, 4)}
    path = save(Speech(), inputs, "onnx", tmp_path, free_axes=2)
    step = serves(koila, path, inputs, {"x": torch.randn(1, 120, 4)}, budget="1MiB")
    assert step.tensors["output/sound"].nbytes * 32 > 1 << 20 >= step.peak_bytes


def test_parts_read_weights_that_are_spilled(koila, tmp_path):
    module = Speech()
    module.duration = nn.Sequential(nn.Linear(4, 300), *(nn.Linear(300, 300) for _ in range(4)))
    module.duration.append(nn.Linear(300, 1))
    inputs = {"x": torch.randn(2, 5, 4)}
    path = save(module, inputs, "onnx", tmp_path)
    assert serves(koila, path, inputs, budget="1MiB", spill=tmp_path).held_bytes > 1 << 20


def test_a_predicted_length_trains(koila, tmp_path):
    module = Speech()
    path = save(module, {"x": torch.randn(2, 5, 4)}, "onnx", tmp_path)
    check_step(koila, path, module, {"x": torch.randn(5, 5, 4)}, chunk=2)


class Competing(nn.Linear):
    def forward(self, x):
        h = super().forward(x)
        rows = h[h[:, 0] > 0].softmax(0)
        return {"rows": torch.cat([rows, x])[:6], "loss": rows.square().sum() + h.sum()}


def test_rows_that_cannot_be_masked_are_counted(koila, tmp_path):
    module = Competing(3, 3)
    path = save(module, {"x": torch.randn(9, 3)}, "onnx", tmp_path)
    check_step(koila, path, module, {"x": 3 * torch.randn(20, 3)}, chunk=7)
    signs = module.weight[0].detach().sign()
    serves(koila, path, *({"x": torch.randn(4, 3) + shift * signs} for shift in (0, 9, -9)))


def test_a_size_is_checked_against_the_budget_when_it_is_known(koila, tmp_path):
    path = written(
        tmp_path,
        """g (int64 n) => (int64[m] y) <int64 zero = {0}, int64 a = {1}, int64 d = {2}> {
            odd = Range(a, n, d)  y = CumSum(odd, zero)
        }""",
    )
    serves(koila, path, *({"n": tensor(n)} for n in (6, 301, 1, -4)), budget="1MiB")
    example = tmp_path / "example.safetensors"
    with pytest.raises(RefusalError, match="1 MiB is too little"):
        koila.run(path, {"n": tensor(10**7)}, inference=True, example=example, budget="1MiB")


def test_the_floor_is_that_of_the_largest_part(koila, tmp_path):
    path = written(
        tmp_path,
        """g (float[1, 100000] x) => (int64[m] y) <int64 a = {0}, int64 d = {1}> {
            sums = CumSum(x, d)  top = ReduceMax<keepdims = 0>(sums)  n = Cast<to = 7>(top)
            y = Range(a, n, d)
        }""",
    )
    inputs = {"x": torch.full((1, 100000), 2**-10)}
    floor = koila.floor(path, inputs, inference=True)
    assert serves(koila, path, inputs, budget=floor).peak_bytes > 400000


def test_shapes_are_inputs(koila, tmp_path):
    path = written(
        tmp_path,
        """g (float[n, 6] x, int64[3] shape, int64[1] a, int64[1] b, int64[1] k)
            => (float[p, q, r] y, float[s, 6] cut, float[t, 6] back, float[n, u] top)
            <int64[1] zero = {0}, int64[1] down = {-2}> {
            shaped = Reshape(x, shape)  y = Softmax(shaped)
            cut = Slice(x, a, b)  back = Slice(x, b, a, zero, down)
            top, places = TopK(x, k)
        }""",
    )
    cases = [([2, 3, 4], 1, 3, 2), ([0, -1, 2], -3, 99, 6), ([-1, 1, 8], 3, 1, 1)]
    batches = [
        {"x": torch.randn(4, 6), "shape": tensor(shape)}
        | {"a": tensor([a]), "b": tensor([b]), "k": tensor([k])}
        for shape, a, b, k in cases
    ]
    serves(koila, path, *batches)
    bad = {"shape": tensor([5, 5, 1])}, {"shape": tensor([-3, 2, 4])}, {"k": tensor([7])}
    messages = r"cannot take the shape \[5, 5, 1\]", "size .* is -3", "is 7 with these inputs"
    for change, message in zip(bad, messages, strict=True):
        with pytest.raises(RefusalError, match=message):
            example = tmp_path / "example.safetensors"
            koila.run(path, batches[0] | change, inference=True, example=example)


def test_a_size_that_must_equal_another_is_checked(koila, tmp_path):
    path = written(
        tmp_path,
        """g (float[n] x, float end) => (float[n] y) <float a = {0}, float d = {1}> {
            steps = Range(a, end, d)  y = Add(x, steps)
        }""",
    )
    serves(koila, path, *({"x": torch.randn(n), "end": tensor(n - 0.5)} for n in (3, 8)))
    with pytest.raises(RefusalError, match=r"needs \$data1 == n .* is 5 with these inputs"):
        koila.run(path, {"x": torch.randn(3), "end": tensor(5.0)}, inference=True)


BRANCH = """
g (float[n, 4] x, bool whole, int64[1] at) => (float[m, 4] y) {
    h = Tanh(x)
    part = If(whole) <then_branch = yes () => (float[n, 4] a) { a = Exp(h) },
                      else_branch = no () => (float[1, 4] b) { b = Gather(h, at) }>
    y = Neg(part)
}"""


def test_only_the_branch_that_is_chosen_runs(koila, tmp_path):
    path = written(tmp_path, BRANCH)
    cases = [(5, False, 2), (3, True, 99), (1, True, 0)]
    batches = [
        {"x": torch.randn(n, 4), "whole": tensor(whole), "at": tensor([at])}
        for n, whole, at in cases
    ]
    serves(koila, path, *batches, chunk=2)
    with pytest.raises(RefusalError, match="only with --inference"):
        koila.run(path, batches[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda parts: parts[0].update(otherwise=9), "one that does not exist"),
        (lambda parts: parts[0].update(next=len(parts)), "no part of the plan makes"),
        (lambda parts: parts[0].update(parts=[dict(parts[1])]), "a part has parts"),
        (lambda parts: parts[0]["buffers"][-1].update(role="update"), "a part cannot have"),
    ],
)
def test_damaged_parts_are_refused(koila, tmp_path, change, message):
    inputs = {"x": torch.randn(2, 4), "whole": tensor(True), "at": tensor([0])}
    koila.run(written(tmp_path, BRANCH), inputs, inference=True)
    plan = json.loads((koila.folder / "plan.json").read_text())
    change(plan["main"]["parts"])
    (koila.folder / "plan.json").write_text(json.dumps(plan))
    files = ["--inputs", "inputs.safetensors", "--out", tmp_path / "out.safetensors"]
    command = [SERVER.with_name("koila"), "run", "plan.json", *files]
    ended = subprocess.run(command, cwd=koila.folder, capture_output=True, text=True, check=False)
    assert ended.returncode == 1
    assert message in ended.stderr


def test_what_a_branch_assumes_binds_only_that_branch(koila, tmp_path):
    path = written(
        tmp_path,
        """g (float[n] x, bool late) => (float y) <int64 first = {0}, int64 sixth = {5}> {
            y = If(late) <then_branch = yes () => (float a) { a = Gather(x, sixth) },
                          else_branch = no () => (float b) { b = Gather(x, first) }>
        }""",
    )
    batches = [{"x": torch.randn(n), "late": tensor(n > 5)} for n in (8, 2)]
    serves(koila, path, *batches)


def test_a_loop_grows_its_state_and_collects_its_turns(koila, tmp_path):
    path = written(
        tmp_path,
        """g (float[n, 3] x, int64 most, float bound) => (float[m, 3] y, float[turns, 3] sums)
            <bool yes = {1}, int64[1] zero = {0}, int64 two = {2}> {
            scale = Sigmoid(bound)
            y, sums = Loop(most, yes, x) <body = turn (int64 i, bool go, float[k, 3] rows)
                                             => (bool again, float[l, 3] more, float[3] total) {
                total = ReduceSum<keepdims = 0>(rows, zero)
                rest = Mod(i, two)  odd = Cast<to = 9>(rest)
                new = If(odd) <then_branch = a () => (float[3] p) { p = Mul(total, scale) },
                               else_branch = b () => (float[3] q) { q = Sqrt(total) }>
                row = Unsqueeze(new, zero)  more = Concat<axis = 0>(rows, row)
                top = ReduceMax<keepdims = 0>(more)  again = Less(top, bound)
            }>
        }""",
    )
    cases = [(2, 99, 50.0), (4, 3, 1e9), (1, 1, 9.0)]
    batches = [
        {"x": torch.rand(n, 3), "most": tensor(most), "bound": tensor(bound)}
        for n, most, bound in cases
    ]
    serves(koila, path, *batches)
    none = koila.run(path, batches[0] | {"most": tensor(0)}, inference=True).tensors
    assert torch.equal(none["output/y"], batches[0]["x"])
    assert none["output/sums"].shape == (0, 3)


def test_each_turn_draws_other_random_numbers(koila, tmp_path):
    path = written(
        tmp_path,
        """g (int64 most) => (float[turns, 2] draws) {
            draws = Loop(most, "") <body = turn (int64 i, bool go) => (bool again, float[2] draw) {
                again = Identity(go)  draw = RandomUniform<shape = [2]>()
            }>
        }""",
    )
    draws = koila.run(path, {"most": tensor(5)}, inference=True).tensors["output/draws"]
    assert len(draws.unique()) == 10


@pytest.mark.parametrize("attributes", ["sorted = 0", "axis = 0", "axis = 1, sorted = 0"])
def test_unique(koila, tmp_path, attributes):
    shape = "a, b" if "axis" in attributes else "a"
    path = written(
        tmp_path,
        f"""g (int64[{"3, n" if "axis = 1" in attributes else "n, 3"}] x)
            => (int64[{shape}] y, int64[u] firsts, int64[v] places, int64[u] counts) {{
            y, firsts, places, counts = Unique<{attributes}>(x)
        }}""",
    )
    batches = [torch.randint(-1, top, (n, 3)) for n, top in ((30, 1), (9, 9), (1, 0))]
    serves(koila, path, *({"x": x.T.contiguous() if "= 1" in attributes else x} for x in batches))


class RelativePositions(nn.Module):
    """The three ways in which attention shifts each row of its scores by one more place."""

    def forward(self, x):
        batch, n = x.shape[:2]
        by_distance = x @ torch.cat([x, x[:, 1:].cos()], 1).transpose(1, 2)
        flat = F.pad(F.pad(by_distance, (0, 1)).reshape(batch, 2 * n * n), (0, n - 1))
        scores = flat.reshape(batch, n + 1, 2 * n - 1)[:, :n][:, :, n - 1 :]
        turned = F.pad(by_distance, (1, 0)).reshape(batch, 2 * n, n)[:, 1:]
        shares = (scores + turned.reshape(batch, n, 2 * n - 1)[:, :, :n].sin()).softmax(-1)
        flat = F.pad(F.pad(shares, (0, n - 1)).reshape(batch, n * (2 * n - 1)), (n, 0))
        back = flat.reshape(batch, n, 2 * n)[:, :, 1:]
        return {"y": back @ torch.cat([x[:, 1:], x], 1)}


def test_rows_that_a_reshape_shifts_are_taken_in_chunks(koila, tmp_path):
    inputs = {"x": torch.randn(1, 600, 4) / 2}
    path = save(RelativePositions(), {"x": torch.randn(2, 7, 4)}, "onnx", tmp_path, free_axes=2)
    serves(koila, path, inputs, {"x": torch.randn(3, 5, 4)}, budget=str(600 * 600 * 4))


class Phase(nn.Module):
    def forward(self, x):
        spectrum = torch.stft(x, 8, 4, window=torch.ones(8), center=False, return_complex=False)
        return {"phase": torch.atan2(spectrum[..., 1], spectrum[..., 0])}


def test_a_negative_mean_has_pytorchs_phase(koila, tmp_path):
    inputs = {"x": torch.rand(2, 32) - 2}
    path = save(Phase(), inputs, "onnx", tmp_path, opset=17)
    phase = koila.run(path, inputs, inference=True).tensors["output/phase"]
    torch.testing.assert_close(phase[:, 0], torch.full((2, 7), torch.pi))


def test_a_sum_of_no_rows_is_zero_whatever_their_factor(koila, tmp_path):
    text = """g (float[n] x, bool[n] keep) => (float y) {
        rows = Compress(x, keep)
        count = Size(rows)
        number = Cast <to = 1> (count)
        share = Reciprocal(number)
        terms = Mul(rows, share)
        sorted = Unique(terms)
        scaled = Mul(sorted, share)
        y = ReduceSum <keepdims = 0> (scaled)
    }"""
    x = tensor([1.0, 2, 4])
    serves(koila, written(tmp_path, text), {"x": x, "keep": x > 1}, {"x": x, "keep": x > 9})


@pytest.mark.parametrize(("start", "limit"), [(0.1, 1.1), (0.2, 0.8)])
def test_a_range_of_floats_rounds_its_span(koila, tmp_path, start, limit):
    text = f"""g (float a, float b) => (float[m] given, float[k] constant)
        <float start = {{{start}}}, float limit = {{{limit}}}, float step = {{0.1}}> {{
        given = Range(a, b, step)
        constant = Range(start, limit, step)
    }}"""
    serves(koila, written(tmp_path, text), {"a": tensor(start), "b": tensor(limit)})


@pytest.mark.parametrize("count", ["n", "eight"])
def test_a_loop_with_no_condition_of_its_own_can_break(koila, tmp_path, count):
    text = f"""g (float[1] x, int64 n) => (float[1] y) <int64 eight = {{8}}, float ten = {{10}}> {{
        y = Loop({count}, "", x) <body = b (int64 i, bool c, float[1] v) => (bool on, float[1] w) {{
            w = Add(v, v)
            top = ReduceMax <keepdims = 0> (w)
            on = Less(top, ten)
        }}>
    }}"""
    step = serves(koila, written(tmp_path, text), {"x": torch.ones(1), "n": tensor(8)})
    assert step.tensors["output/y"] == 16


def test_no_rows_can_be_flattened_and_stepped_through(koila, tmp_path):
    text = """g (float[5, 4] x, int64[1] n) => (float[m] flat, float[k, 4] odd)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] four = {4}> {
        rows = Slice(x, zero, n, zero)
        count = Shape <end = 1> (rows)
        total = Mul(count, four)
        flat = Reshape(rows, total)
        odd = Slice(rows, one, four, zero, two)
    }"""
    x = torch.randn(5, 4)
    serves(koila, written(tmp_path, text), *({"x": x, "n": tensor([n])} for n in (3, 0, 1, 5)))
