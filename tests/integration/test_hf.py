"""The transformers adapter on tiny models, against eager attention."""

import pytest
import torch
import transformers
from support import SIMULATED, long_case, long_if_simulated
from support.hf import HOLES, MODES, STEPS, Spy, assert_close, eager, ours, prompt_for
from support.tiny_models import VOCABULARY, WINDOW, generated_logits, left_padded, tiny_model

from torch_fm_attn import hf

DECODERS = ["llama", "gemma2", "gpt_oss", "qwen3_5_text", "deepseek_v3", *map(long_case, ("mistral", "gemma3_text"))]
ON_EVERY_DEVICE = ["gemma2", *map(long_if_simulated, ("llama", "gpt_oss"))]


def check_generation(model_type, mode, device, steps):
    inputs, options = prompt_for(mode), MODES[mode]
    try:
        expected = generated_logits(eager(model_type), inputs, steps, **options)
    except ValueError as refusal:
        pytest.skip(f"eager attention does not support it: {refusal}")
    model = ours(model_type, device)
    assert_close(generated_logits(model, inputs, steps, **options), expected)
    cache = hf.Cache(model.config, 40 if mode == "static" else None)
    options = {} if mode == "static" else options
    assert_close(generated_logits(model, inputs, steps, past_key_values=cache, **options), expected)
    assert any(type(layer).__module__.startswith("torch_fm_attn") for layer in cache.layers)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model_type", DECODERS)
def test_generation(model_type, mode):
    check_generation(model_type, mode, "cpu", STEPS)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model_type", ON_EVERY_DEVICE)
def test_generation_on_a_gpu(gpu, model_type, mode):
    check_generation(model_type, mode, gpu, 13 if SIMULATED else STEPS)


def test_causal_sliding_and_left_padded_masks_travel_as_lengths():
    with Spy() as spy:
        generated_logits(ours("gemma2"), left_padded(11), 2)
    assert [call["mask"] for call in spy.calls] == [None] * 4
    assert [call["kv_start_tensor"].tolist() for call in spy.calls] == [[4, 0], [4, 0], [0, 0], [4, 0]]
    assert [call["window_left"] for call in spy.calls] == [WINDOW - 1, -1] * 2


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_mask_with_holes_while_decoding(device, model_type):
    inputs = {"input_ids": torch.randint(2, VOCABULARY, (2, 9)), "attention_mask": HOLES}
    expected = generated_logits(eager(model_type), inputs, 16)
    model = ours(model_type, device)
    for cache in (None, hf.Cache(model.config), hf.Cache(model.config, 30)):
        assert_close(generated_logits(model, inputs, 16, past_key_values=cache), expected)


@pytest.mark.parametrize(
    "arguments",
    [
        {"attention_mask": HOLES.cummin(1).values},
        {"attention_mask": torch.randn(2, 1, 9, 9)},
        {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 0, 1, 2]] * 2), "use_cache": False},
    ],
    ids=["right-padded", "ready-made", "packed"],
)
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_any_other_mask(model_type, arguments):
    tokens = torch.randint(2, VOCABULARY, (2, 9))
    real = arguments["attention_mask"].bool() if arguments.get("attention_mask", tokens[0]).dim() == 2 else ...
    with torch.no_grad():
        assert_close(*(model(tokens, **arguments).logits[real] for model in (ours(model_type), eager(model_type))))


def test_a_static_prefill_with_no_mask_sees_only_its_own_tokens():
    tokens = torch.randint(2, VOCABULARY, (1, 9))
    with torch.no_grad():
        cache = transformers.StaticCache(eager("llama").config, 16)
        assert_close(ours("llama")(tokens, past_key_values=cache).logits, eager("llama")(tokens).logits)


@pytest.mark.parametrize(
    ("model_type", "changes", "inputs"),
    [
        ("bert", {"is_decoder": False}, {"input_ids": HOLES + 5, "attention_mask": HOLES}),
        ("vit", {"image_size": 48}, {"pixel_values": torch.randn(2, 3, 48, 48)}),
        (
            "whisper",
            {"max_source_positions": 20, "init_std": 0.2},
            {"input_features": torch.randn(2, 80, 40), "decoder_input_ids": HOLES + 5},
        ),
        ("t5", {}, {"input_ids": HOLES + 5, "attention_mask": HOLES, "decoder_input_ids": HOLES[:, :5] + 7}),
    ],
)
@pytest.mark.parametrize("route", ["enable", "load"])
def test_encoders_and_cross_attention(model_type, changes, inputs, route):
    model = tiny_model(model_type, "eager", transformers.AutoModel, **changes)
    with torch.no_grad():
        expected = model(**inputs).last_hidden_state
        model = (
            hf.enable(model)
            if route == "enable"
            else tiny_model(model_type, "fm_attn", transformers.AutoModel, **changes)
        )
        with Spy() as spy:
            assert_close(model(**inputs).last_hidden_state, expected)
    assert len(spy.calls) == (6 if model.config.is_encoder_decoder else 2)


def test_t5_generates():
    model = tiny_model("t5", "eager", transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=0)
    inputs = {"input_ids": HOLES + 5, "attention_mask": HOLES}
    expected = generated_logits(model, inputs, 5)
    assert_close(generated_logits(hf.enable(model), inputs, 5), expected)


def test_autocast_mixes_the_dtypes_that_reach_attention():
    tokens = torch.randint(2, VOCABULARY, (1, 9))
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        logits, expected = (model(tokens).logits for model in (ours("llama"), eager("llama")))
    torch.testing.assert_close(logits, expected, rtol=0, atol=0.02 * expected.abs().max().item())


def test_a_whole_forward_compiles_with_its_masks():
    torch.compiler.reset()
    inputs = left_padded(11)
    with torch.no_grad():
        logits = torch.compile(ours("gemma2"), backend="eager", fullgraph=True)(**inputs, use_cache=False).logits
        assert_close(logits[:, 4:], eager("gemma2")(**inputs).logits[:, 4:])
