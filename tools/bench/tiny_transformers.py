"""Each of transformers' architectures, from its default configuration made tiny."""

import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
import transformers.modeling_layers
import transformers.modeling_utils  # once, and not in each child
from transformers.models.auto import modeling_auto
from verdicts import Candidate, at_most

# The tasks whose labels are easy to make, then the bare model, then any other.
TASKS = ["IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CTC", "MASKED_LM"]
TASKS += ["CAUSAL_LM", "ZERO_SHOT_IMAGE_CLASSIFICATION", "IMAGE_CLASSIFICATION", "OBJECT_DETECTION"]
TABLES = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in TASKS] + ["MODEL_MAPPING_NAMES"]
TABLES += [name for name in vars(modeling_auto) if re.fullmatch("MODEL_.*_NAMES", name)]
FAMILIES = sorted({family for table in TABLES for family in getattr(modeling_auto, table)})

BATCH, LENGTH, WIDTH, VOCABULARY, SIDE = 3, 16, 32, 320, 64
MAX_WEIGHTS = 8_000_000
DEPTH = r"(?!num_feat_extract).*(layers?|blocks|depth)(_\w+coder)?"
DERIVED = "per_layer_config|qk_head_dim|out_features|stage_names|_name_or_path|output_attentions"
# For settings that have no default.
GIVEN: dict[str, Any] = {"pad_token_id": 0, "decoder_start_token_id": 0, "vocab_size": VOCABULARY}
GIVEN |= {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
GIVEN |= {"prediction_length": 4, "default_language": "en_XX"}
# The most that a setting may be. The first pattern that matches its name holds.
COUNTS = {
    r".*(shared_experts?|n_groups?|topk_group|first_k_dense_replace|layer_offset|expand)": 1,
    r".*(per_tok(en)?|top_?k|layer_period|attention_interval)": 2,
    r"index_n_heads": 32,  # with few, scores tie at 0, and PyTorch leaves topk's choice open
    r".*experts": 4,
    r".*vocab_size.*": VOCABULARY,
    r".*filters": 4,
    r".*(queries|proposals|max_text_length)": 6,
    r"(max_.*(positions?|embeddings|seq_len(gth)?)|n_positions|n_ctx)": 512,
    r".*(intermediate|ffn|_ff|inner|mlp|feedforward)(_hidden)?(_size|_dim)?(_mlp)?": 2 * WIDTH,
}


def _widths(width: int, heads: int) -> dict[str, int]:
    return {
        r"rotary_dim": width // 4,
        r".*(head_dim|head_size|d_kv|kv_channels|d_head|dim_head)": width // heads,
        r".*(heads?|query_groups)": heads,
        r"(?!.*(patch|image|kernel|window|chunk|feature_size|frame|hop|grid))"
        r".*(size|dim|dims|sizes|_rank|embd|width|channels|features)|d_\w+|.*d_model": width,
    }


def candidates(family: str) -> Iterator[Candidate]:
    """Smaller ones first, and those that run more of the model."""
    found = [getattr(modeling_auto, table).get(family) for table in TABLES]
    names = list(dict.fromkeys(n if isinstance(n, str) else n[0] for n in found if n))
    small = COUNTS | {r"(image|img)_size": SIDE}
    sizes = [small | _widths(*each) for each in ((WIDTH, 2), (64, 4), (256, 2))]
    sizes += [small, COUNTS | _widths(WIDTH, 2), COUNTS]
    for name, rules in [(n, sizes[0]) for n in names[:2]] + [(names[0], s) for s in sizes[1:]]:
        build = functools.cache(functools.partial(_build, name, rules))
        for wanted in ("all", "image sizes", "frames", "no labels", "text", "main"):
            yield functools.partial(_with_inputs, build, wanted)
            if not build.cache_info().currsize:  # no inputs can help
                break


def _build(name: str, rules: dict[str, int]) -> Any:
    kind = getattr(transformers, name)
    default = kind.config_class()
    config = type(default)(**_shrunk(default.to_dict(), rules))
    with at_most(MAX_WEIGHTS):
        model = kind(config)
    for each in model.modules():
        if hasattr(each, "mrope_section") and hasattr(each, "inv_freq"):
            n = len(each.inv_freq)
            each.mrope_section[:] = [n - 2 * (n // 3), n // 3, n // 3]
    return model


def _shrunk(settings: dict[str, Any], rules: dict[str, int]) -> dict[str, Any]:
    depths = [v for k, v in settings.items() if re.fullmatch(DEPTH, str(k)) and type(v) is int]
    staged = any(isinstance(settings.get(key), list) for key in ("depths", "hidden_sizes"))
    layers = max(2, len(settings.get("out_indices") or ()))
    if settings.get("model_type") == "timm_backbone":
        resnet = transformers.ResNetConfig(out_indices=settings["out_indices"])
        return _shrunk(resnet.to_dict(), rules)
    result = {}
    for key, value in settings.items():
        most = next((n for pattern, n in rules.items() if re.fullmatch(pattern, str(key))), None)
        if re.fullmatch(DERIVED, str(key)):
            continue
        if isinstance(value, dict):
            value = _shrunk(value, rules)
        elif not isinstance(key, str) or isinstance(value, bool):
            pass
        elif isinstance(value, float) and re.search("drop|jitter|noise|mask_time_prob", key):
            value = 0.0
        elif key == "initializer_range":
            value = 0.1  # or attention is uniform, and its gradients are too small to judge
        elif re.search("token(_id|_index)$|pad_index", key) and type(value) is int:
            value = value if value < VOCABULARY else VOCABULARY - 1 - value % 97
        elif value is None:
            value = most if key in ("num_key_value_heads", "head_dim") else GIVEN.get(key)
        elif key == "out_indices" and not staged:
            value = list(range(layers + 1))[-len(value) :]
        elif re.fullmatch(DEPTH, key) and type(value) is int and not staged:
            value = min(value, layers)
        elif type(value) is int and most:
            value = min(value, most)
        elif isinstance(value, list | tuple) and value:
            if len(value) in depths and len(value) > 2 and not staged and "conv" not in key:
                value = [value[0], next((v for v in value if v != value[0]), value[0])]
            if re.search("depths|num_blocks|layers_per", key):
                most = 2 if len(value) < 3 else 1
            if most and all(type(each) is int for each in value):
                value = [min(each, most) for each in value]
        result[key] = value
    return result


def _setting(config: Any, *names: str, default: Any) -> Any:
    parts = [getattr(config, key, None) for key in ("vision_config", "audio_config")]
    parts += [config, getattr(config, "encoder_config", None)]
    values = (getattr(part, name, None) for name in names for part in parts)
    value = next(filter(None, values), default)
    return value[0] if isinstance(value, list | tuple) else value


def _with_inputs(build: Any, wanted: str) -> Any:
    model = build()
    setting, name = functools.partial(_setting, model.config), type(model).__name__
    parameters = inspect.signature(model.forward).parameters
    ids = torch.randint(4, min(setting("vocab_size", default=32), 32), (BATCH, LENGTH))
    side, channels = setting("image_size", default=SIDE), setting("num_channels", default=3)
    frames = [setting("num_frames", "frames_per_clip", default=2)] if wanted == "frames" else []
    bins = setting(
        "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80
    )
    steps = 2 * setting("max_source_positions", default=48)
    mask = torch.ones_like(ids)
    mask[0, -3:] = 0
    text: dict[str, Any]
    text = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": ids[:, :7].clone()}
    inputs: dict[str, Any] = text | {
        "pixel_values": torch.randn(BATCH, *frames, channels, side, side),
        "input_values": torch.randn(BATCH, 4000),
        "qformer_input_ids": ids,
        "past_values": torch.randn(BATCH, setting("context_length", default=32), 1),
        "bbox": torch.randint(30, (BATCH, LENGTH, 4)).sort().values,
    }
    if "input_ids" not in parameters:
        inputs["pixel_values_videos"] = inputs["pixel_values"]
        del inputs["attention_mask"]
        inputs["input_features"] = torch.randn(BATCH, steps, bins)
        inputs["input_features_mask"] = torch.ones(BATCH, steps, dtype=torch.long)
    if wanted == "frames":  # and sound with its channels first
        inputs["input_values"] = inputs["input_values"][:, None]
        if "input_features" in inputs:
            inputs["input_features"] = inputs["input_features"].mT.contiguous()
    if {"image_grid_thw", "grid_thw"} & parameters.keys():
        patch = setting("patch_size", default=14) ** 2 * setting("temporal_patch_size", default=1)
        inputs["pixel_values"] = inputs["hidden_states"] = torch.randn(BATCH * 16, 3 * patch)
        inputs["image_grid_thw"] = inputs["grid_thw"] = torch.tensor([[1, 4, 4]] * BATCH)
    elif wanted in ("image sizes", "frames"):
        inputs["image_sizes"] = torch.tensor([[side, side]] * BATCH)
    if wanted != "no labels" and not name.endswith("Model"):
        box = {"class_labels": torch.tensor([0, 1]), "boxes": 0.2 + 0.3 * torch.rand(2, 4)}
        inputs["labels"] = text["labels"] = (
            [box] * BATCH if "Detection" in name
            else ids[:, 0] % 2 if "Classification" in name
            else ids[:, :7].clone() if "decoder_input_ids" in parameters or "CTC" in name
            else ids.clone()
        )  # fmt: skip
    if wanted == "text":
        inputs = text
    elif wanted == "main":
        inputs = {model.main_input_name: inputs[model.main_input_name]}
    inputs = {key: value for key, value in inputs.items() if key in parameters}
    token = getattr(model.config, "image_token_id", None)
    if token and {"pixel_values", "input_ids"} <= inputs.keys():
        _place_images(model, inputs, token)
    return model, inputs


@torch.no_grad()
def _place_images(model: Any, inputs: dict[str, Any], token: int) -> None:
    """Starts each text with a placeholder for each of its image's features."""
    images = {key: value for key, value in inputs.items() if re.match("pixel|image", key)}
    if strategy := getattr(model.config, "vision_feature_select_strategy", None):
        images["vision_feature_select_strategy"] = strategy
    features = model.get_image_features(**images, return_dict=True).pooler_output
    count = sum(each.numel() // each.shape[-1] for each in features) // BATCH
    for key, fill in (("input_ids", token), ("attention_mask", 1), ("labels", -100)):
        if key in inputs:
            inputs[key] = torch.nn.functional.pad(inputs[key], (count, 0), value=fill)
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == token).int()
