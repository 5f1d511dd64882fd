"""Files that others made run in a quarter of their activation memory, and give the same results.

The models come from Hugging Face and from the onnx package. KOILA_ALL_MODELS=1 adds the slow ones.
"""

import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from onnx import numpy_helper
from torch import nn
from torch_formats import assert_near, check_step, save

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
SCALES = [("BatchNormalization", 1), ("BatchNormalization", 4)]


def slow(*values):
    skipped = not os.environ.get("KOILA_ALL_MODELS")
    return pytest.param(*values, marks=pytest.mark.skipif(skipped, reason="needs KOILA_ALL_MODELS"))


class Squeezed:
    """Gives a model room for weights, gradients, inputs and outputs, and a quarter of the rest."""

    def __init__(self, koila):
        self.koila = koila

    def run(self, path, inputs, **options):
        whole = self.koila.run(path, inputs, plan_only=True, unchunked=True, **options)
        activations = whole.unchunked_bytes - whole.held_bytes
        budget = whole.held_bytes + activations // 4
        step = self.koila.run(path, inputs, budget=str(budget), **options)
        used = step.peak_bytes - whole.held_bytes
        print(f"activations: {used / 2**20:.1f} of {activations / 2**20:.1f} MiB")
        assert 0 < step.peak_bytes <= budget
        assert step.chunks > 1
        return step


@pytest.fixture
def squeezed(koila):
    torch.manual_seed(0)
    return Squeezed(koila)


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options)


def padded_tokens(batch, length):
    mask = torch.arange(length) < torch.randint(4, length + 1, (batch, 1))
    return torch.randint(1000, 30000, (batch, length)) * mask, mask.long()


@pytest.fixture
def minilm():
    tokens, mask = padded_tokens(32, 64)
    inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": tokens % 2}
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), inputs


def test_minilm_inference(squeezed, minilm):
    path, inputs = minilm
    (wanted,) = session_of(path).run(None, {name: x.numpy() for name, x in inputs.items()})
    step = squeezed.run(path, inputs, inference=True)
    assert_near("output", step.tensors["output/last_hidden_state"], torch.from_numpy(wanted))


def test_minilm_training(squeezed, minilm):
    from transformers import AutoModel

    path, inputs = minilm
    net = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    net.embeddings.word_embeddings.padding_idx = None  # ONNX has no such thing
    target = torch.randn(32, 64, 384)
    loss = F.mse_loss(net(**inputs).last_hidden_state, target)
    loss.backward()
    step = squeezed.run(path, inputs | {"target": target}, loss="mse")
    assert_near("loss", step.tensors["loss"], loss.detach())

    # The exporter transposed the matrices and dropped their names, so values tell which is which.
    stored = {x.name: numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}
    trained = {name: x for name, x in net.named_parameters() if x.grad is not None}
    assert len(trained) == len([name for name in step.tensors if name.startswith("grad/")])
    largest = max(float(x.grad.norm()) for x in trained.values())
    for name, x in trained.items():
        wanted = x.grad
        if name not in stored:
            (name,) = [key for key, y in stored.items() if np.array_equal(y, x.detach().T)]
            wanted = wanted.T
        assert_near(name, step.tensors[f"grad/{name}"], wanted, 1e-2 * largest)


@pytest.mark.parametrize("voice", [slow("ljspeech"), slow("john")])
def test_a_piper_voice(koila, voice):
    file = f"en/en_US/{voice}/medium/en_US-{voice}-medium.onnx"
    path = Path(hf_hub_download("rhasspy/piper-voices", file))
    torch.manual_seed(0)
    inputs = {
        "input": torch.randint(3, 60, (2, 80)),
        "input_lengths": torch.tensor([80, 50]),
        "scales": torch.tensor([0.0, 1.0, 0.0]),
    }
    (wanted,) = session_of(path).run(None, {name: x.numpy() for name, x in inputs.items()})
    step = koila.run(path, inputs, inference=True, budget="80MiB")
    assert (step.tensors["output/output"] - wanted).norm() < 1e-3 * np.linalg.norm(wanted)


class ResNet(nn.Module):
    def __init__(self):
        import timm

        super().__init__()
        self.net = timm.create_model("resnet18.a1_in1k", pretrained=True).train()

    def batch(self, n):
        x = torch.randn(n, 3, 128, 128, dtype=self.net.fc.weight.dtype)
        return {"x": x, "target": torch.randint(1000, (n,))}

    def forward(self, x, target):
        return {"loss": F.cross_entropy(self.net(x), target)}


class T5(nn.Module):
    def __init__(self):
        from transformers import T5ForConditionalGeneration

        super().__init__()
        self.net = T5ForConditionalGeneration.from_pretrained("google-t5/t5-small", use_cache=False)
        self.eval()  # without dropout, both sides compute the same function

    def batch(self, n):
        tokens, mask = padded_tokens(n, 48)
        labels, scored = padded_tokens(n, 24)
        return {"tokens": tokens, "mask": mask, "labels": labels.masked_fill(scored == 0, -100)}

    def forward(self, tokens, mask, labels):
        return {"loss": self.net(tokens, attention_mask=mask, labels=labels).loss}


@pytest.mark.parametrize(
    ("make", "way", "dtype"),
    [
        (ResNet, "onnx", torch.float32),
        slow(ResNet, "pt2", torch.float64),
        slow(T5, "onnx", torch.float32),
        slow(T5, "pt2", torch.float64),
    ],
)
def test_training_step(squeezed, tmp_path, make, way, dtype):
    # In float32 a few of the millions of ReLUs fall on the other side of 0. That moves PyTorch's
    # own gradients of this ResNet by 0.6% from those in float64, where the usual bound holds.
    tolerance = 2e-2 if dtype == torch.float32 else 5e-4
    module = make().to(dtype)
    path = save(module, module.batch(2), way, tmp_path)
    check_step(squeezed, path, module, module.batch(32), tolerance)
    path.unlink()


def with_random_weights(model):
    """A light model fills most weights with one number, by a ConstantOfShape."""
    random = np.random.default_rng(0)
    graph = model.graph
    stored = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    shapes = {name: x.shape for name, x in stored.items() if x.dtype == np.float32}
    for node in [x for x in graph.node if x.op_type == "ConstantOfShape"]:
        shapes[node.output[0]] = stored[node.input[0]]
        graph.node.remove(node)
    roles = {name: (x.op_type, i) for x in graph.node for i, name in enumerate(x.input)}
    for name, shape in shapes.items():
        values = random.random(shape, np.float32) - 0.5
        if len(shape) > 1:
            values *= (12 / np.prod(shape[1:] if shape[0] > 1 else shape[-1])) ** 0.5
        elif roles.get(name) in SCALES or name.endswith("_w_0"):
            values += 1
        else:
            values *= 0.02
        stored[name] = values
    del graph.initializer[:]
    graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in stored.items())
    model.ir_version = 4  # before this, each initializer had to be an input too
    if graph.node[-1].op_type == "Softmax":  # it may be flat or saturated, and hide a fault
        scores = graph.node[-1].input[0]
        graph.output.append(
            onnx.helper.make_tensor_value_info(scores, onnx.TensorProto.FLOAT, None)
        )
    return model


@pytest.mark.parametrize(
    "name",
    [
        "squeezenet",
        "shufflenet",
        slow("bvlc_alexnet"),
        slow("densenet121"),
        slow("inception_v1"),
        slow("inception_v2"),
        slow("resnet50"),
        slow("vgg19"),
        slow("zfnet512"),
    ],
)
def test_light_model(squeezed, tmp_path, name):
    path = tmp_path / "model.onnx"
    onnx.save(with_random_weights(onnx.load(LIGHT / f"light_{name}.onnx")), path)
    session = session_of(path)
    (image,) = session.get_inputs()
    x = torch.randn(32, *image.shape[1:]) * torch.linspace(1, 8, 32).view(-1, 1, 1, 1)
    each = [session.run(None, {image.name: sample[None].numpy()}) for sample in x]
    step = squeezed.run(path, {image.name: x}, inference=True)
    for output, parts in zip(session.get_outputs(), zip(*each, strict=True), strict=True):
        got, wanted = step.tensors[f"output/{output.name}"], torch.from_numpy(np.concatenate(parts))
        assert_near(output.name, got, wanted)
    # What all samples share must not hide a fault in what tells their scores apart.
    assert wanted.std(0).norm() > 1e-3 * wanted.mean(0).norm()
    assert_near("differences", got - got.mean(0), wanted - wanted.mean(0))
    path.unlink()
