"""Guesses at the inputs that a model takes, from its signature and its config."""

import inspect
import itertools

import torch
from transformers import PreTrainedConfig

from .configs import FIRST_SPECIAL_TOKEN
from .special_cases import INPUTS

TEXT_TOKENS, PADDING = 11, 2
PLACEHOLDERS = (16, 4, 1, *range(2, 41), 64, 257)  # how many an image or a sound may stand for


def setting(config, *names, default=None):
    """The first that the config or one of its parts has."""
    configs = [config]
    for one in configs:
        configs += [part for part in vars(one).values() if isinstance(part, PreTrainedConfig)]
    found = (getattr(one, name, None) for name in names for one in configs)
    return next((value for value in found if value is not None), default)


def _side(size):
    return size[0] if isinstance(size, (list, tuple)) else size["height"] if isinstance(size, dict) else size


def _images(config, takes):
    """Two images, or two videos, in each layout that the model may want."""
    vision = getattr(config, "vision_config", None) or config
    patch = _side(setting(vision, "patch_size", default=16))
    side = min(_side(setting(vision, "image_size", default=4 * patch)), 512)
    channels, sizes = setting(vision, "num_channels", default=3), torch.tensor([[side, side]] * 2)
    frames, patches = setting(vision, "num_frames", "frames_per_clip", default=2), torch.tensor([[1, 4, 4]] * 2)
    name = next((name for name in ("pixel_values", "pixel_values_videos", "hidden_states") if name in takes), None)
    if name is None:
        return
    for grid in {"image_grid_thw", "grid_thw"} & takes:
        for depth in (setting(vision, "temporal_patch_size", "patch_temporal", default=1), 1):
            yield {name: torch.randn(32, 3 * depth * patch**2), grid: patches}
        yield {name: torch.randn(32, 3, patch, patch), grid: patches}
    if "spatial_shapes" in takes:
        shown = (torch.arange(18) < 16).long().expand(2, -1)
        yield {name: torch.randn(2, 18, 3 * patch**2), "spatial_shapes": patches[:, 1:], "pixel_attention_mask": shown}
    for places in {"image_position_ids", "pixel_position_ids"} & takes:
        grid = torch.cartesian_prod(torch.arange(6), torch.arange(6))
        yield {
            name: torch.rand(2, 45, 3 * patch**2),
            places: torch.cat([grid, torch.full((9, 2), -1)]).expand(2, -1, -1),
        }
    if "target_sizes" in takes:
        yield {name: torch.randn(1, 3, patch, 32 * patch), "target_sizes": patches[:, 1:].int()}
    for shape in ((), (1,), (2,), (frames,)):
        for more in [{}, {"image_sizes": sizes}][: 1 + ("image_sizes" in takes)]:
            yield {name: torch.randn(2, *shape, channels, side, side)} | more
    for side in (128, 224):
        yield {name: torch.randn(2, channels, side, side)}


def _sounds(config, takes):
    audio = getattr(config, "audio_config", None) or config
    bins = setting(audio, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_feat_size",
                   "input_dim", "feature_size", default=128)  # fmt: skip
    if "input_features" in takes:
        masks = {"input_features_mask", "feature_attention_mask"} & takes
        for frames in (40, 100):
            for shape in ((bins, frames), (frames, bins)):
                features = {"input_features": torch.randn(2, *shape)}
                yield features | dict.fromkeys(masks, torch.ones(2, frames, dtype=torch.bool))
                if masks:
                    yield features
    if "input_values" in takes:
        for shape in ((4000,), (1, 9600), (setting(audio, "max_length", default=40), bins)):
            yield {"input_values": torch.randn(2, *shape)}


def _text(config, takes, placeholders):
    """`placeholders` has the count of each special token."""
    words = torch.randint(3, FIRST_SPECIAL_TOKEN, (2, TEXT_TOKENS))
    special = torch.tensor([token for token, count in placeholders.items() for _ in range(count)]).long()
    tokens = torch.cat([words[:, :4], special.expand(2, -1), words[:, 4:]], dim=1)
    inputs = {"input_ids": tokens}
    if "feature_attention_mask" in takes:  # these need a mask for the text too
        inputs["attention_mask"] = torch.ones_like(tokens)
    if (image := setting(config, "image_token_id", "image_token_index")) in placeholders:
        inputs |= dict.fromkeys(sorted({"mm_token_type_ids", "token_type_ids"} & takes)[:1], (tokens == image).long())
    return inputs


def guesses(model):
    """For each choice of images and sounds, the inputs with each number of placeholder tokens."""
    config, takes = model.config, set(inspect.signature(model.forward).parameters)
    torch.manual_seed(0)
    rest = {"decoder_input_ids": torch.randint(3, FIRST_SPECIAL_TOKEN, (2, 9))} if "decoder_input_ids" in takes else {}
    special = INPUTS.get(config.model_type, lambda config: {})(config)
    special = {name: given for name, given in special.items() if name in takes}
    image_token = setting(config, "image_token_id", "image_token_index", "image_patch_id", "video_token_index")
    audio_token = setting(config, "audio_token_id", "audio_token_index")
    choices = itertools.chain(
        ((media, image_token) for media in _images(config, takes)),
        ((media, audio_token) for media in _sounds(config, takes)),
        [({}, None)],
    )
    for media, token in choices:
        if "input_ids" not in takes:
            yield [media | rest | special]
        else:
            counts = [{}] if token is None else ({token: count} for count in PLACEHOLDERS)
            yield (_text(config, takes, count) | media | rest | special for count in counts)


def padded(model, inputs, side):
    """The first row is shorter. A model that takes no such mask gives None."""
    takes = inspect.signature(model.forward).parameters
    name = next(
        (name for name in ("input_ids", "input_values", "input_features") if inputs.get(name) is not None), None
    )
    if name is None or "attention_mask" not in takes:
        return None
    length = inputs[name].shape[1]
    hidden = PADDING if name == "input_ids" else length // 4
    mask = torch.ones(len(inputs[name]), length, dtype=torch.long)
    mask[0, slice(hidden) if side == "left" else slice(-hidden, None)] = 0
    return inputs | {"attention_mask": mask}
