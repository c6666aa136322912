"""The transformers adapter on tiny models, against eager attention."""

import copy
import functools

import pytest
import torch
import transformers
from support import SIMULATED
from tiny_models import VOCABULARY, WINDOW, generated_logits, left_padded, tiny_model
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from torch_fm_attn import hf

DECODERS = ["llama", "mistral", "gemma2", "gemma3_text", "gpt_oss", "qwen3_5_text", "deepseek_v3"]
ON_EVERY_DEVICE = ["llama", "gemma2", "gpt_oss"]
CHANGES = {"gemma2": {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4}}  # so that the cap matters
STEPS = 20  # with the prompt, enough to wrap a ring

MODES = {
    "greedy": {},
    "left-padded": {},
    "beam": {"num_beams": 2},
    "prompt-lookup": {"prompt_lookup_num_tokens": 4},
    "chunked": {"prefill_chunk_size": 4},
    "static": {"cache_implementation": "static"},
}


def assert_close(logits, expected):
    torch.testing.assert_close(logits.cpu(), expected, rtol=0, atol=2e-4 * expected.abs().max().item())


@functools.cache
def eager(model_type):
    return tiny_model(model_type, **CHANGES.get(model_type, {}))


def ours(model_type, device="cpu"):
    return hf.enable(copy.deepcopy(eager(model_type)).to(device))


def prompt_for(mode):
    if mode in ("left-padded", "beam", "static"):
        return left_padded(11)
    return {"input_ids": torch.randint(2, VOCABULARY, (1, 4)).repeat(1, 3)}  # repeats give prompt lookup a draft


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


class Spy(TorchDispatchMode):
    """Notes each op's name, and the attention op's arguments."""

    def __init__(self):
        super().__init__()
        self.names, self.calls = [], []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        self.names.append(op.name())
        if op.name() == "fm_attn::attention":
            self.calls.append(dict(zip((argument.name for argument in op._schema.arguments), arguments, strict=False)))
        result = op(*arguments, **(keywords or {}))
        if torch.is_tensor(result) and result.is_cpu and any(torch.is_tensor(x) and not x.is_cpu for x in arguments):
            self.names.append("a copy to the host")
        return result


def test_causal_sliding_and_left_padded_masks_travel_as_lengths():
    with Spy() as spy:
        generated_logits(ours("gemma2"), left_padded(11), 2)
    assert [call["mask"] for call in spy.calls] == [None] * 4
    assert [call["kv_start_tensor"].tolist() for call in spy.calls] == [[4, 0], [4, 0], [0, 0], [4, 0]]
    assert [call["window_left"] for call in spy.calls] == [WINDOW - 1, -1] * 2


@pytest.mark.parametrize("capacity", [None, 20])
def test_a_decode_step_reads_nothing_back_and_copies_no_cache(gpu, capacity):
    model = ours("gemma2", gpu)
    inputs = {name: tensor.to(gpu) for name, tensor in left_padded(12).items()}
    cache = hf.Cache(model.config, capacity)
    with torch.no_grad():
        model(**{name: tensor[:, :11] for name, tensor in inputs.items()}, past_key_values=cache)
        stored = [(layer.store.keys if hasattr(layer, "store") else layer.keys).data_ptr() for layer in cache.layers]
        with Spy() as spy:
            model(inputs["input_ids"][:, 11:], attention_mask=inputs["attention_mask"], past_key_values=cache)
    assert not {
        "a copy to the host",
        "aten::_local_scalar_dense",
        "aten::item",
        "aten::nonzero",
        "aten::index_select",
    } & set(spy.names)
    assert [call["k"].data_ptr() for call in spy.calls] == stored
    assert spy.calls[0]["k"].shape[2] == WINDOW + 16


HOLES = torch.tensor([[1, 0, 1, 1, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1, 1, 1]])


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


@pytest.mark.parametrize("capacity", [None, 20])
@pytest.mark.parametrize("prompt_too", [True, False])
def test_our_cache_under_autocast(capacity, prompt_too):
    model, tokens = ours("gemma2"), torch.randint(2, VOCABULARY, (1, 9))
    cache = hf.Cache(model.config, capacity)
    with torch.no_grad():
        with torch.autocast("cpu", torch.float16, enabled=prompt_too):
            model(tokens[:, :6], past_key_values=cache)
        with torch.autocast("cpu", torch.float16):
            logits = torch.cat([model(part, past_key_values=cache).logits for part in tokens[:, 6:].split(2, 1)], 1)
        expected = eager("gemma2")(tokens).logits[:, 6:]
    torch.testing.assert_close(logits.float(), expected, rtol=0, atol=0.02 * expected.abs().max().item())
    stored = [getattr(layer, "store", layer) for layer in cache.layers]
    assert {rows.dtype for each in stored for rows in (each.keys, each.values)} == {
        torch.float16 if prompt_too else torch.float32
    }


def test_a_cache_with_a_capacity_decodes_in_one_compiled_graph():
    torch.compiler.reset()
    counters.clear()
    inputs, model = left_padded(11), ours("gemma2")
    config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    options = {"past_key_values": hf.Cache(model.config, 40), "compile_config": config, "disable_compile": False}
    assert_close(generated_logits(model, inputs, STEPS, **options), generated_logits(eager("gemma2"), inputs, STEPS))
    assert counters["stats"]["unique_graphs"] == 1


def test_a_whole_forward_compiles_with_its_masks():
    torch.compiler.reset()
    inputs = left_padded(11)
    with torch.no_grad():
        logits = torch.compile(ours("gemma2"), backend="eager", fullgraph=True)(**inputs, use_cache=False).logits
        assert_close(logits[:, 4:], eager("gemma2")(**inputs).logits[:, 4:])


def test_a_compiled_forward_steps_through_a_ring():
    torch.compiler.reset()
    model, tokens = ours("gemma2"), torch.randint(2, VOCABULARY, (1, 26))
    cache, step = hf.Cache(model.config, 26), torch.compile(model, backend="eager", fullgraph=True)
    with torch.no_grad():
        model(tokens[:, :20], past_key_values=cache)
        logits = [step(token.clone(), past_key_values=cache).logits for token in tokens[:, 20:].split(1, dim=1)]
        assert_close(torch.cat(logits, dim=1), eager("gemma2")(tokens).logits[:, 20:])


@pytest.mark.parametrize(("model_type", "message"), [("bloom", "itself"), ("mpt", "itself"), ("deepseek_v4", "fused")])
def test_a_model_that_we_would_get_wrong_is_refused_either_way(model_type, message):
    with torch.device("meta"):
        model = tiny_model(model_type)
        with pytest.raises(ValueError, match=f"'{model_type}'.* {message}"):
            hf.enable(model)
        assert model.config._attn_implementation == "eager"
        with pytest.raises(ValueError, match=f"'{model_type}'.* {message}"):
            tiny_model(model_type, "fm_attn")


@pytest.mark.parametrize("use", [lambda mask: mask[:, 0], lambda mask: mask.dtype, torch.ones(1).add, torch.exp])
def test_a_model_that_computes_with_its_mask_is_refused(use):
    model = ours("llama")
    model.model.layers[0].register_forward_pre_hook(lambda _, __, given: use(given["attention_mask"]), with_kwargs=True)
    with pytest.raises(ValueError, match="'llama' works on its attention mask itself"):
        model(HOLES)


@pytest.mark.parametrize("keyword", [{"output_attentions": True}, {"indices": HOLES}, {"sinks": torch.ones(4)}])
def test_an_unknown_keyword_is_refused_by_name(keyword):
    with pytest.raises(ValueError, match=next(iter(keyword))):
        ours("llama")(HOLES, **keyword)


def test_the_cache_refuses_other_attention_an_encoder_and_too_many_tokens():
    with pytest.raises(ValueError, match=r"call hf\.enable"):
        eager("mistral")(HOLES, past_key_values=hf.Cache(eager("mistral").config))
    with pytest.raises(ValueError, match="decoder-only"):
        hf.Cache(transformers.T5Config())
    model = ours("llama")
    with pytest.raises(ValueError, match="capacity of 8"):
        model(HOLES, past_key_values=hf.Cache(model.config, 8))


def test_a_growing_cache_outgrows_its_buffers_and_refuses_another_batch():
    model, tokens = ours("llama"), torch.randint(2, VOCABULARY, (2, 300))
    cache = hf.Cache(model.config)
    with torch.inference_mode():
        model(tokens[:, :3], past_key_values=cache)
    with torch.no_grad():
        logits = [model(chunk, past_key_values=cache).logits for chunk in tokens[:, 3:].split(99, dim=1)]
        assert_close(torch.cat(logits, dim=1), eager("llama")(tokens).logits[:, 3:])
        with pytest.raises(ValueError, match="has batch size"):
            model(tokens[:1, :1], past_key_values=cache)


def test_a_ring_refuses_a_ready_made_mask():
    model = ours("mistral")
    cache = hf.Cache(model.config)
    model(HOLES, past_key_values=cache)
    with pytest.raises(ValueError, match="ready-made mask"):
        model(HOLES[:, :1], attention_mask=torch.zeros(1, 1, 1, 1), past_key_values=cache)


def test_a_prefilled_ring_widens_for_long_drafts():
    model, tokens = ours("gemma2"), torch.randint(2, VOCABULARY, (1, 75))
    cache = hf.Cache(model.config)
    with torch.no_grad():
        model(tokens[:, :40], past_key_values=cache)
        cache.layers[0].activate_past_recording(recurrent_states_to_keep=30)
        model(tokens[:, 45:], past_key_values=cache)
        cache.crop(-30)
        assert_close(model(tokens[:, 40:41], past_key_values=cache).logits, eager("gemma2")(tokens).logits[:, 40:41])


@pytest.mark.parametrize("capacity", [None, 20])
def test_a_length_can_be_kept_and_cropped_back_to(capacity):
    model = ours("gemma2")
    cache = hf.Cache(model.config, capacity)
    model(HOLES[:, :5], past_key_values=cache)
    kept = cache.get_seq_length()
    model(HOLES[:, 5:], past_key_values=cache)
    cache.crop(kept - cache.get_seq_length())
    assert cache.get_seq_length() == 5
    cache.reset()
    rows = HOLES if capacity else HOLES[:1]
    assert_close(model(rows, past_key_values=cache).logits, eager("gemma2")(rows).logits)


@pytest.mark.long
def test_compiled_generation_with_a_chunked_prompt():
    torch.compiler.reset()
    inputs, model = left_padded(11), ours("gemma2")
    config = transformers.CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    options = {"past_key_values": hf.Cache(model.config, 40), "compile_config": config, "disable_compile": False}
    logits = generated_logits(model, inputs, 5, prefill_chunk_size=4, **options)
    assert_close(logits, generated_logits(eager("gemma2"), inputs, 5))


def test_generate_compiles_by_itself_on_a_real_gpu(cuda):
    torch.compiler.reset()
    inputs, model = left_padded(11), ours("gemma2", cuda)
    logits = generated_logits(model, inputs, STEPS, past_key_values=hf.Cache(model.config, 40), disable_compile=False)
    assert_close(logits, generated_logits(eager("gemma2"), inputs, STEPS))


def test_a_prefilled_cache_can_be_copied_and_repeated():
    model, tokens = ours("gemma2"), torch.randint(2, VOCABULARY, (1, 12))
    cache = hf.Cache(model.config)
    with torch.no_grad():
        model(tokens[:, :10], past_key_values=cache)
        repeated = copy.deepcopy(cache)
        repeated.batch_repeat_interleave(3)
        logits = model(tokens[:, 10:].expand(3, -1), past_key_values=repeated).logits
        assert_close(logits, eager("gemma2")(tokens).logits[:, 10:].expand(3, -1, -1))
    assert (cache.get_seq_length(), repeated.get_seq_length()) == (10, 12)
