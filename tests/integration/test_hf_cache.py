"""hf.Cache on tiny models, against eager attention."""

import copy
import re

import pytest
import torch
import transformers
from support import ROOT, long_case, needs_jit_trace
from support.caches import pickled
from support.hf import HOLES, STEPS, Spy, assert_close, compiling_afresh, eager, ours
from support.tiny_models import VOCABULARY, WINDOW, generated_logits, left_padded
from torch._dynamo.utils import counters
from transformers.masking_utils import create_sliding_window_causal_mask

import torch_fm_attn as fa
from torch_fm_attn import hf


@pytest.mark.parametrize("capacity", [None, 20])
def test_a_decode_step_reads_nothing_back_and_copies_no_cache(gpu, capacity):
    model = ours("gemma2", gpu)
    inputs = {name: tensor.to(gpu) for name, tensor in left_padded(12).items()}
    cache = hf.Cache(model.config, capacity)
    with torch.no_grad():
        model(**{name: tensor[:, :11] for name, tensor in inputs.items()}, past_key_values=cache)
        stored = [layer.store.keys.data_ptr() for layer in cache.layers]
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
    inputs, model = left_padded(11), ours("gemma2")
    options = {"past_key_values": hf.Cache(model.config, 40), **compiling_afresh("aot_eager")}
    assert_close(generated_logits(model, inputs, STEPS, **options), generated_logits(eager("gemma2"), inputs, STEPS))
    assert counters["stats"]["unique_graphs"] == 1


def test_a_compiled_forward_steps_through_a_ring():
    torch.compiler.reset()
    model, tokens = ours("gemma2"), torch.randint(2, VOCABULARY, (1, 26))
    cache, step = hf.Cache(model.config, 26), torch.compile(model, backend="eager", fullgraph=True)
    with torch.no_grad():
        model(tokens[:, :20], past_key_values=cache)
        logits = [step(token.clone(), past_key_values=cache).logits for token in tokens[:, 20:].split(1, dim=1)]
        assert_close(torch.cat(logits, dim=1), eager("gemma2")(tokens).logits[:, 20:])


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
    inputs, model = left_padded(11), ours("gemma2")
    options = {"past_key_values": hf.Cache(model.config, 40), **compiling_afresh("eager", fullgraph=False)}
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


def halve_values(layer):
    layer.values = layer.values * 0.5


def halve_in_place(layer):
    layer.keys.mul_(0.5)


def drop_the_first_token(layer):
    layer.keys, layer.values = layer.keys[:, :, 1:], layer.values[:, :, 1:]


def swap(layer):
    layer.keys, layer.values = layer.values, layer.keys


@pytest.mark.parametrize(
    ("model_type", "capacity", "edit"),
    [("llama", None, drop_the_first_token)]
    + [(*kind, edit) for kind in [("gemma2", None), ("gemma2", 20)] for edit in (halve_values, halve_in_place, swap)],
)
@torch.no_grad()
def test_an_edit_of_a_layer_acts_as_on_the_stock_cache(model_type, capacity, edit):
    model, tokens, logits = ours(model_type), torch.randint(2, VOCABULARY, (2, 12)), []
    for cache in (hf.Cache(model.config, capacity), transformers.DynamicCache(config=model.config)):
        model(tokens[:, :10], past_key_values=cache)
        edit(cache.layers[0]), edit(cache.layers[1])
        logits += [torch.cat([model(token, past_key_values=cache).logits for token in tokens[:, 10:].split(1, 1)], 1)]
    assert_close(*logits)


@torch.no_grad()
def test_an_edit_reaches_a_compiled_step():
    torch.compiler.reset()
    model, tokens, logits = ours("gemma2"), torch.randint(2, VOCABULARY, (1, 11)), []
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for cache, step in (
        (hf.Cache(model.config, 20), compiled),
        (transformers.DynamicCache(config=model.config), model),
    ):
        model(tokens[:, :10], past_key_values=cache)
        halve_values(cache.layers[0]), halve_in_place(cache.layers[1])
        logits += [step(tokens[:, 10:], past_key_values=cache).logits]
    assert_close(*logits)


@torch.no_grad()
def test_only_a_growing_layer_takes_keys_of_another_shape():
    model = ours("gemma2")
    cache = hf.Cache(model.config, 20)
    assert [(layer.store, layer.keys) for layer in cache.layers] == [(None, None)] * 2
    model(HOLES, past_key_values=cache)
    for layer in cache.layers:
        for rows in (layer.keys[:, :, 1:], layer.keys.half(), None):
            with pytest.raises(ValueError, match=r"must keep its torch.float32 \[2, 2, \d, 16\] on cpu"):
                layer.keys = rows


def shallow_copy(cache):
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    return twin


@pytest.mark.parametrize("duplicate", [copy.copy, shallow_copy, copy.deepcopy])
@pytest.mark.parametrize("capacity", [None, 20])
@torch.no_grad()
def test_a_copy_and_its_original_leave_each_other_alone(capacity, duplicate):
    model, tokens = ours("gemma2"), torch.randint(2, VOCABULARY, (1, 13))
    for nth_cropped in range(2):
        caches = [hf.Cache(model.config, capacity)]
        model(tokens[:, :12], past_key_values=caches[0])
        with torch.inference_mode():
            caches.append(duplicate(caches[0]))
        cropped = caches.pop(nth_cropped)
        cropped.crop(-5)
        model(tokens[:, :3], past_key_values=cropped)
        assert_close(model(tokens[:, 12:], past_key_values=caches[0]).logits, eager("gemma2")(tokens).logits[:, 12:])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
@torch.no_grad()
def test_a_copy_made_under_inference_mode_has_its_own_linear_layers(duplicate):
    model, tokens = ours("qwen3_5_text"), torch.randint(2, VOCABULARY, (1, 9))
    cache = hf.Cache(model.config)
    with torch.inference_mode():
        model(tokens[:, :8], past_key_values=cache)
        twins = [duplicate(cache), duplicate(cache)]
    for twin in twins:
        assert_close(model(tokens[:, 8:], past_key_values=twin).logits, eager("qwen3_5_text")(tokens).logits[:, 8:])


@torch.no_grad()
def test_keys_that_were_handed_out_stay_as_they_were():
    model = ours("llama")
    cache = hf.Cache(model.config)
    model(HOLES, past_key_values=cache)
    held = cache.layers[0].keys
    before = held.clone()
    cache.crop(-4)
    model(HOLES[:, :4] + 7, past_key_values=cache)
    assert torch.equal(held, before)


@pytest.mark.parametrize("kind", [{}, {"capacity": 20}], ids=str)
@torch.no_grad()
def test_a_stock_cache_takes_over_by_iteration(kind):
    model, tokens = ours("gemma2"), torch.randint(2, VOCABULARY, (2, 12))
    cache = hf.Cache(model.config, **kind)
    model(tokens[:, :5], past_key_values=cache)
    logits = model(tokens[:, 5:], past_key_values=transformers.DynamicCache(cache)).logits
    assert_close(logits, eager("gemma2")(tokens).logits[:, 5:])
    assert cache.max_cache_len == kind.get("capacity", -1)


@pytest.mark.parametrize("kind", [{}, {"capacity": 20}, {"quantize": "int8"}], ids=str)
@pytest.mark.parametrize("argument", [3, 9, -9])
@torch.no_grad()
def test_a_positive_or_overlong_crop_does_what_the_installed_release_does(kind, argument):
    model, outcomes = ours("gemma2"), []
    for cache in (hf.Cache(model.config, **kind), transformers.DynamicCache(config=model.config)):
        model(HOLES[:, :5], past_key_values=cache)
        try:
            outcomes += [cache.crop(argument)]
        except ValueError as error:
            outcomes += [str(error)]
        outcomes += [[int(layer.get_seq_length()) for layer in cache.layers]]
    assert outcomes[:2] == outcomes[2:]


@pytest.mark.parametrize("capacity", [None, 80])
@torch.no_grad()
def test_a_recording_ring_takes_back_any_draft_and_then_narrows(capacity):
    model, tokens = ours("gemma2"), torch.randint(2, VOCABULARY, (1, 75))
    cache = hf.Cache(model.config, capacity)
    cache.activate_past_recording()
    for chunk in (tokens[:, :50], *tokens[:, 50:].split(1, dim=1)):
        model(chunk, past_key_values=cache)
    cache.crop(-45)
    assert_close(model(tokens[:, 30:31], past_key_values=cache).logits, eager("gemma2")(tokens).logits[:, 30:31])
    assert cache.layers[0].store.capacity == WINDOW + 16


def test_an_assistant_whose_long_drafts_are_rejected():
    inputs, assistant = {"input_ids": torch.randint(2, VOCABULARY, (1, 30))}, copy.deepcopy(eager("llama"))
    assistant.generation_config.update(num_assistant_tokens=22, assistant_confidence_threshold=0)
    model = ours("gemma2")
    cache = hf.Cache(model.config)
    options = {"assistant_model": assistant, "past_key_values": cache}
    stop = [lambda tokens, scores, **others: torch.tensor([cache.get_seq_length() > 31])]
    logits = generated_logits(model, inputs, 30, stopping_criteria=transformers.StoppingCriteriaList(stop), **options)
    assert_close(logits, generated_logits(eager("gemma2"), inputs, len(logits)))


@pytest.mark.parametrize("quantize", [None, long_case("int8")])
@torch.no_grad()
def test_one_graph_takes_every_chunk_of_a_prompt_after_early_initialization(quantize):
    torch.compiler.reset()
    counters.clear()
    model, chunks, logits = ours("gemma2"), torch.randint(2, VOCABULARY, (8, 2, 4)), []
    for step in (torch.compile(model, backend="aot_eager", fullgraph=True), model):
        cache = hf.Cache(model.config, 40, quantize)
        cache.early_initialization(2, 2, 16, torch.float32, torch.device("cpu"))
        logits += [torch.cat([step(chunk.clone(), past_key_values=cache).logits for chunk in chunks], dim=1)]
    assert_close(logits[0], logits[1] if quantize else eager("gemma2")(torch.cat([*chunks], dim=1)).logits)
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.long
@torch.no_grad()
def test_a_graph_builds_the_mask_of_a_padded_chunk():
    torch.compiler.reset()
    inputs, model, logits = left_padded(12), ours("gemma2"), []
    cache, step = hf.Cache(model.config, 40), torch.compile(model, backend="eager", fullgraph=True)
    cache.early_initialization(2, 2, 16, torch.float32, torch.device("cpu"))
    for end in (4, 8, 12):
        tokens, padding = inputs["input_ids"][:, end - 4 : end], inputs["attention_mask"][:, :end]
        logits += [step(tokens, attention_mask=padding, past_key_values=cache).logits]
    assert_close(torch.cat(logits, dim=1)[:, 4:], eager("gemma2")(**inputs).logits[:, 4:])


@pytest.mark.long
def test_generate_compiles_the_chunks_of_a_padded_prompt_whole():
    inputs, model = left_padded(12), ours("gemma2")
    cache = hf.Cache(model.config, 40)
    cache.early_initialization(2, 2, 16, torch.float32, torch.device("cpu"))
    logits = generated_logits(
        model, inputs, 5, prefill_chunk_size=4, past_key_values=cache, **compiling_afresh("eager")
    )
    assert_close(logits, generated_logits(eager("gemma2"), inputs, 5))


@torch.no_grad()
def test_an_offloaded_layer_lies_on_the_cpu_and_comes_back(gpu):
    model, tokens = ours("gemma2", gpu), torch.randint(2, VOCABULARY, (1, 12))
    cache = hf.Cache(model.config, 20)
    model(tokens[:, :11].to(gpu), past_key_values=cache)
    for index, layer in enumerate(cache.layers):
        cache.offload(index, only_non_sliding=False)
        assert {buffer.device.type for buffer in layer.store.buffers()} == {"cpu"}
        layer.prefetch()
    assert_close(model(tokens[:, 11:].to(gpu), past_key_values=cache).logits, eager("gemma2")(tokens).logits[:, 11:])


@pytest.mark.parametrize("capacity", [None, 40])
def test_generation_with_offloading(cuda, capacity):
    inputs, model = left_padded(11), ours("gemma2", cuda)
    cache = hf.Cache(model.config, capacity, offloading=True)
    logits = generated_logits(model, inputs, 5, past_key_values=cache)
    assert_close(logits, generated_logits(eager("gemma2"), inputs, 5))
    assert cache.layers[1].keys.is_cpu


@needs_jit_trace
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
@needs_jit_trace
def test_under_jit_trace_a_growing_layer_concatenates_and_a_ring_refuses():
    def twice(index):
        def forward(k):
            cache = hf.Cache(eager("gemma2").config)
            cache.update(k, k, index)
            return cache.update(2 * k, k, index)[0]

        return torch.jit.trace(forward, torch.ones(1, 1, 2, 8))

    k = torch.randn(1, 1, 3, 8)
    assert torch.equal(twice(1)(k), torch.cat([k, 2 * k], dim=2))
    with pytest.raises(ValueError, match=r"torch\.jit\.trace would freeze"):
        twice(0)


def test_a_ring_refuses_rows_that_are_too_wide_by_name():
    with pytest.raises(ValueError, match=r"'gemma2' caches rows of size 1024.*use a stock cache"):
        hf.Cache(eager("gemma2").config).update(*torch.ones(2, 1, 1, 3, 1024), 0)


def test_cross_attention_keeps_a_stock_layer():
    config = transformers.MllamaTextConfig(num_hidden_layers=2, cross_attention_layers=[1])
    cache = hf.Cache(config, 20)
    assert [cache.update(*torch.ones(2, 1, 2, 3, 8), index)[0].shape[2] for index in range(2)] == [20, 3]


def test_the_adapter_uses_no_private_member_of_kvcache():
    private = {name for name in dir(fa.KVCache(1, 1, 8, sliding_window=2)) if re.fullmatch(r"_[a-z_]*[a-z]", name)}
    code = "".join(path.read_text() for path in (ROOT / "torch_fm_attn" / "hf").glob("*.py"))
    assert private & set(re.findall(r"(?<!self)\.(_\w+)", code)) == set()
    assert "_step" in private


@pytest.mark.parametrize(
    "write",
    [lambda layer: layer.cumulative_length.fill_(7), lambda layer: setattr(layer, "cumulative_length", 7)],
    ids=["fill", "assign"],
)
@pytest.mark.parametrize("reads_keys", [False, True])
@torch.no_grad()
def test_a_write_to_cumulative_length_counts(device, write, reads_keys):
    model, tokens = ours("gemma2", device), torch.randint(2, VOCABULARY, (1, 12))
    cache = hf.Cache(model.config, 20)
    model(torch.cat([tokens[:, :7], tokens[:, :3]], dim=1).to(device), past_key_values=cache)
    for layer in cache.layers:
        assert not reads_keys or layer.keys.shape[2] == (WINDOW - 1 if layer.is_sliding else 10)
        write(layer)
    assert cache.get_seq_length() == 7
    assert_close(model(tokens[:, 7:].to(device), past_key_values=cache).logits, eager("gemma2")(tokens).logits[:, 7:])


@pytest.mark.parametrize("is_initialized", [False, True])
@pytest.mark.parametrize("kind", ["bidirectional", "prefix", "ready-made"])
@torch.no_grad()
def test_a_ring_with_a_capacity_takes_any_prompt_mask(kind, is_initialized):
    def logits(model, cache):
        model.config.is_causal, mask = kind != "bidirectional", None
        if kind == "prefix":  # as for an image, the rule says nothing of the keys that do not exist yet
            sees_ahead = {"or_mask_function": lambda batch, head, query, key: query < 2}
            mask = create_sliding_window_causal_mask(model.config, torch.ones(2, 4, 8), None, cache, **sees_ahead)
        elif kind == "ready-made":
            mask = torch.arange(16.0).view(1, 1, 4, 4).sin()
        return model(HOLES[:, :4] + torch.arange(4), attention_mask=mask, past_key_values=cache).logits

    model = ours("mistral")
    cache = hf.Cache(model.config, 20)
    if is_initialized:
        cache.early_initialization(2, 2, 16, torch.float32, torch.device("cpu"))
    assert_close(logits(model, cache), logits(copy.deepcopy(eager("mistral")), None))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
@torch.no_grad()
def test_keys_that_were_held_from_before_a_copy_still_edit_the_original(duplicate):
    model, tokens, logits = ours("gemma2"), torch.randint(2, VOCABULARY, (1, 11)), []
    for cache, twin_of in (
        (hf.Cache(model.config, 20), duplicate),
        (transformers.DynamicCache(config=model.config), copy.deepcopy),
    ):
        model(tokens[:, :10], past_key_values=cache)
        held = [layer.keys.mul_(0.5) for layer in cache.layers]
        twin = twin_of(cache)
        for keys in held:
            keys.neg_()
        logits += [torch.cat([model(tokens[:, 10:], past_key_values=one).logits for one in (cache, twin)])]
    assert_close(*logits)


def interrupt(*ignored):
    raise KeyboardInterrupt


@pytest.mark.parametrize("kind", [{}, {"capacity": 20}, {"quantize": "int8"}], ids=str)
@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize("earlier", [0, 8])
@torch.no_grad()
def test_after_an_interrupt_between_layers_the_cache_refuses_until_a_reset(model_type, kind, earlier):
    model = ours(model_type)
    cache = hf.Cache(model.config, **kind)
    if earlier:
        model(HOLES[:, :earlier], past_key_values=cache)
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(HOLES[:, :1], past_key_values=cache)
    for one, tokens in ((copy.deepcopy(cache), 1), (cache, 1), (cache, 3)):
        with pytest.raises(ValueError, match=r"layers differ in length.*reset\(\)"):
            model(HOLES[:, :tokens], past_key_values=one)
    cache.reset()
    assert_close(*(model(HOLES, past_key_values=one).logits for one in (cache, hf.Cache(model.config, **kind))))


@torch.no_grad()
def test_a_caller_may_leave_the_full_layers_shorter_than_the_sliding_ones():
    model, tokens, logits = ours("gemma2"), torch.randint(2, VOCABULARY, (2, 12)), []
    for cache in (hf.Cache(model.config), transformers.DynamicCache(config=model.config)):
        model(tokens[:, :10], past_key_values=cache)
        drop_the_first_token(cache.layers[1])
        logits += [torch.cat([model(token, past_key_values=cache).logits for token in tokens[:, 10:].split(1, 1)], 1)]
    assert_close(*logits)


@torch.no_grad()
def test_a_refusal_says_what_to_do():
    model = ours("mistral")
    with pytest.raises(TypeError, match=r"config is a MistralForCausalLM.*pass model\.config"):
        hf.Cache(model)
    cache = hf.Cache(model.config)
    with pytest.raises(ValueError, match=r"keys cannot be set on an empty .* update\(keys, values\)"):
        cache.layers[0].keys = torch.ones(1, 2, 3, 16)
    model(HOLES.repeat(1, 4), past_key_values=cache)
    with pytest.raises(ValueError, match=r"crop cannot remove 18 tokens.* only 17.*activate_past_recording"):
        cache.crop(-18)
    with pytest.raises(TypeError, match=r"float16, but it must match the cache's, torch\.float32: convert it"):
        model.half()(HOLES, past_key_values=cache)
