"""A quantized `hf.Cache` on tiny models, against eager attention on the numbers that it stores."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers
from support.caches import as_stored, bytes_of
from support.hf import MODES, Spy, assert_close, compiling_afresh, eager, ours, prompt_for
from support.tiny_models import VOCABULARY, generated_logits, left_padded, tiny_model
from torch._dynamo.utils import counters

from torch_fm_attn import hf


def recording_cache(config, capacity=None, quantize="int8"):
    cache, record = hf.Cache(config, capacity, quantize), []
    update = cache.update
    cache.update = lambda k, v, *rest, **named: record.append((k, v)) or update(k, v, *rest, **named)
    return cache, record


def replaying_cache(config, record, quantize="int8"):
    """A stock cache that stores what ours did. Its model's own keys could round to a neighbouring int8."""
    cache = transformers.DynamicCache(config=config)
    update = cache.update

    def replay(k, v, *rest, **named):
        stored = (rows.float() for rows in as_stored(SimpleNamespace(quantize=quantize), *record.pop(0)))
        return update(*stored, *rest, **named)

    cache.update = replay
    return cache


def check_generation(stock, model, mode, steps, quantize="int8"):
    inputs, options = prompt_for(mode), {} if mode == "static" else MODES[mode]
    cache, record = recording_cache(model.config, 40 if mode == "static" else None, quantize)
    logits = generated_logits(model, inputs, steps, past_key_values=cache, **options)
    replay = replaying_cache(stock.config, record, quantize)
    assert_close(logits, generated_logits(stock, inputs, steps, past_key_values=replay, **options))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss"])
def test_generation(model_type, mode):
    check_generation(eager(model_type), ours(model_type), mode, 20)


@pytest.mark.parametrize("mode", ["beam", "static"])
@pytest.mark.parametrize("quantize", ["int4", ("int8", "int4"), (None, "int4")], ids=str)
def test_generation_in_other_formats(quantize, mode):
    check_generation(eager("gemma2"), ours("gemma2"), mode, 20, quantize)


@pytest.mark.parametrize("mode", ["greedy", "beam", "static"])
def test_generation_on_a_gpu(gpu, mode):
    check_generation(eager("gemma2"), ours("gemma2", gpu), mode, 13)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("mistral", {"head_dim": 12}), ("qwen3_5_text", {}), ("gemma3n_text", {}), ("mllama", {})],
    ids=["odd head size", "linear layers", "shared keys", "reads layer.keys"],
)
def test_other_models(model_type, changes):
    stock = tiny_model(model_type, **changes)
    check_generation(stock, hf.enable(copy.deepcopy(stock)), "left-padded", 4)


@pytest.mark.parametrize("capacity", [None, 20])
def test_a_decode_step_reads_the_codes_in_place(device, capacity):
    model, tokens = ours("gemma2", device), torch.randint(2, VOCABULARY, (1, 12)).to(device)
    cache = hf.Cache(model.config, capacity, quantize="int8")
    with torch.no_grad():
        model(tokens[:, :11], past_key_values=cache)
        with Spy() as spy:
            model(tokens[:, 11:], past_key_values=cache)
    read = [(call["k"].dtype, call["k"].data_ptr(), call["v_exponents"].data_ptr()) for call in spy.calls]
    stores = [layer.store for layer in cache.layers]
    assert read == [(torch.int8, store.keys.data_ptr(), store.value_exponents.data_ptr()) for store in stores]
    assert device == "cpu" or not {"a copy to the host", "aten::_local_scalar_dense"} & set(spy.names)


def test_it_takes_at_most_057_of_the_bytes():
    model, sizes = ours("gemma2").half(), []
    for quantize in ("int8", None):
        cache = hf.Cache(model.config, 64, quantize)
        model(torch.ones(2, 3, dtype=torch.long), past_key_values=cache)
        sizes.append(sum(bytes_of(layer.store) for layer in cache.layers))
    assert sizes[0] <= 0.57 * sizes[1]


def test_with_a_capacity_it_decodes_in_one_compiled_graph():
    inputs, model = left_padded(11), ours("gemma2")
    logits = [
        generated_logits(model, inputs, 14, past_key_values=hf.Cache(model.config, 40, "int8"), **options)
        for options in (compiling_afresh("eager"), {})
    ]
    assert_close(*logits)
    assert counters["stats"]["unique_graphs"] == 1


def test_a_ring_widens_and_repeats_its_rows():
    model, tokens = ours("gemma2"), torch.randint(2, VOCABULARY, (1, 75))
    cache = hf.Cache(model.config, quantize="int8")
    with torch.no_grad():
        model(tokens[:, :40], past_key_values=cache)
        expected = model(tokens[:, 40:41], past_key_values=copy.deepcopy(cache)).logits
        cache.layers[0].activate_past_recording(recurrent_states_to_keep=30)
        model(tokens[:, 45:], past_key_values=cache)
        cache.crop(-30)
        cache.batch_repeat_interleave(2)
        assert_close(model(tokens[:, 40:41].expand(2, 1), past_key_values=cache).logits, expected.expand(2, 1, -1))


@pytest.mark.parametrize(
    "use", [lambda k: k[..., :4], lambda k: k * 2, lambda k: k.transpose(1, 2), lambda k: k.to(torch.half), torch.exp]
)
def test_computing_with_the_cached_keys_is_refused(use):
    keys, _ = hf.Cache(eager("llama").config, quantize="int8").update(*torch.ones(2, 1, 2, 3, 16), 0)
    assert (keys.shape, keys.dtype) == ((1, 2, 3, 16), torch.float32)
    with pytest.raises(ValueError, match="'llama' works on its cached keys or values itself"):
        use(keys)


def test_a_model_that_needs_its_cached_keys_is_refused_by_name():
    model = tiny_model("deepseek_v3", "fm_attn")
    with pytest.raises(ValueError, match="'deepseek_v3' works on"):
        generated_logits(model, left_padded(9), 2, past_key_values=hf.Cache(model.config, quantize="int8"))


def test_what_cannot_be_quantized_is_refused():
    with pytest.raises(ValueError, match="quantize is 'int2'"):
        hf.Cache(eager("llama").config, quantize="int2")
    with pytest.raises(ValueError, match="'llama4_text' keeps keys in a DynamicSlidingWindowLayer"):
        hf.Cache(transformers.Llama4TextConfig(), quantize="int8")


@pytest.mark.parametrize("trained", ["q_proj", "v_proj"])
def test_a_backward_is_refused(trained):
    model = ours("llama").requires_grad_(False)
    getattr(model.model.layers[1].self_attn, trained).requires_grad_()
    logits = model(torch.ones(1, 3, dtype=torch.long), past_key_values=hf.Cache(model.config, quantize="int8")).logits
    with pytest.raises(NotImplementedError):
        logits.sum().backward()
