"""The smallest member of each of torchvision's families."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torchvision import models
from verdicts import Candidate, without_repeats

FAMILIES = {
    models.get_model_builder(name).__module__.removeprefix("torchvision.models."): name
    for name in sorted(
        models.list_models(exclude="quantized_*"),  # the same architectures again
        key=lambda name: -models.get_model_weights(name).DEFAULT.meta["num_params"],
    )
}


def candidates(family: str) -> Iterator[Candidate]:
    for side, shallow in ((64, True), (64, False), (224, True), (300, True)):
        yield functools.partial(_build, family, side, shallow)


def _build(family: str, side: int, shallow: bool) -> Any:
    options: dict[str, Any] = {"num_classes": 5}
    inputs: tuple[Any, ...] = (torch.randn(3 if side == 64 else 2, 3, side, side),)
    if family.startswith(("detection", "segmentation")):
        options["weights_backbone"] = None
    if family.startswith("detection"):
        options |= {} if "ssd" in family else {"min_size": side, "max_size": side}
        options |= {"box_batch_size_per_image": 4} if "rcnn" in family else {}
        target = {
            "boxes": torch.tensor([[4.0, 6, 40, 50], [20, 10, 60, 44]]),
            "labels": torch.tensor([1, 3]),
            "masks": torch.randint(2, (2, side, side), dtype=torch.uint8),
            "keypoints": torch.cat([20 + 20 * torch.rand(2, 17, 2), torch.ones(2, 17, 1)], 2),
        }
        inputs = (list(torch.rand(2, 3, side, side)), [target, target])
    elif family.startswith("video"):
        inputs = (torch.randn(2, 3, 16, side // 2, side // 2),)
    elif family.startswith("optical_flow"):
        options, inputs = {}, (*torch.randn(2, 2, 3, 128, 128), 2)
    elif family == "vision_transformer":
        options["image_size"] = side
    elif family in ("googlenet", "inception"):
        options["init_weights"] = False
    model = models.get_model(FAMILIES[family], **options)
    if family == "video.s3d":  # its own pooling needs 224 by 224
        model.avgpool = torch.nn.AdaptiveAvgPool3d(1)
    return without_repeats(model) if shallow else model, inputs
