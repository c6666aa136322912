"""Training tiny transformers models, against eager attention."""

import copy
import itertools

import pytest
import torch
import transformers
from support import long_case
from support.tiny_models import VOCABULARY, tiny_model

from torch_fm_attn import hf

PADDING = torch.tensor([[1] * 7 + [0] * 4, [1] * 11])
POSITIONS = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5, 6, 7], [4, 5, 6, 7, 8, 9, 10, 11, 0, 0, 1]])
STARTS = torch.tensor([0, 3, 11, 19, 20, 22], dtype=torch.int32)
COLLATED = {"cu_seq_lens_q": STARTS, "cu_seq_lens_k": STARTS, "max_length_q": 8, "max_length_k": 8}

MODELS = {
    "llama": (transformers.AutoModelForCausalLM, {}),
    "gemma2": (transformers.AutoModelForCausalLM, {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4}),
    "gpt_oss": (transformers.AutoModelForCausalLM, {}),
    "t5": (transformers.AutoModelForSeq2SeqLM, {"decoder_start_token_id": 0, "dropout_rate": 0.0}),
    "bert": (
        transformers.AutoModelForMaskedLM,
        {"is_decoder": False, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    ),
}


def model_pair(model_type, device="cpu", **changes):
    """With eager attention on the CPU, and with ours on `device`."""
    factory, settings = MODELS[model_type]
    eager = tiny_model(model_type, "eager", factory, **settings | changes).train()
    return eager, hf.enable(copy.deepcopy(eager).to(device))


def step(model, tokens, **inputs):
    """The parameters' gradients by name, and the backward ops of ours that ran."""
    inputs = {"input_ids": tokens, "labels": tokens} | inputs
    model.zero_grad()
    loss = model(**{name: x.to(model.device) if torch.is_tensor(x) else x for name, x in inputs.items()}).loss
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    ops = {event.name for event in profile.events() if event.name.startswith("fm_attn::") and "backward" in event.name}
    return {name: weight.grad.cpu() for name, weight in model.named_parameters() if weight.grad is not None}, ops


def assert_close(gradients, expected):
    """Each on its own scale. The floor is for those that are zero but for rounding, such as a key bias's."""
    assert gradients.keys() == expected.keys()
    floor = 1e-6 * max(gradient.abs().max() for gradient in expected.values())
    for name, exact in expected.items():
        assert (gradients[name] - exact).abs().max() <= 2e-4 * exact.abs().max() + floor, name


@pytest.fixture
def tokens():
    return torch.randint(2, VOCABULARY, (2, 11))


@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointed"])
@pytest.mark.parametrize("model_type", MODELS)
def test_parameters_get_eager_attentions_gradients(device, tokens, model_type, checkpointing):
    eager, ours = model_pair(model_type, device)
    if checkpointing:
        ours.gradient_checkpointing_enable()
    gradients, ops = step(ours, tokens, attention_mask=PADDING)
    assert_close(gradients, step(eager, tokens, attention_mask=PADDING)[0])
    assert ops == {"fm_attn::attention_backward"}


@pytest.mark.parametrize(
    ("inputs", "op"),
    [
        ({"use_cache": False}, "varlen_attention"),
        ({"use_cache": False, **COLLATED}, "varlen_attention"),
        ({"use_cache": True, "cu_seq_lens_q": STARTS}, "varlen_attention"),
        ({"attention_mask": torch.ones(2, 11), **COLLATED}, "attention"),
    ],
    ids=["positions", "both", "starts", "starts and a mask"],
)
@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_packed_sequences_stay_apart(device, tokens, model_type, inputs, op):
    eager, ours = model_pair(model_type, device)
    gradients, ops = step(ours, tokens, position_ids=POSITIONS, **inputs)
    assert_close(gradients, step(eager, tokens, position_ids=POSITIONS, use_cache=False)[0])
    assert ops == {f"fm_attn::{op}_backward"}


def test_an_encoder_keeps_packed_sequences_apart(tokens):
    eager, ours = model_pair("bert")
    packed = ours(tokens, position_ids=POSITIONS, **COLLATED).logits.flatten(0, 1)
    for span in itertools.starmap(slice, itertools.pairwise(STARTS.tolist())):
        alone = eager(tokens.view(1, -1)[:, span], position_ids=POSITIONS.view(1, -1)[:, span]).logits[0]
        torch.testing.assert_close(packed[span], alone, rtol=0, atol=1e-4)


@pytest.mark.parametrize("inputs", [long_case({}), COLLATED], ids=["positions", "both"])
def test_a_compiled_model_trains_on_packed_sequences(tokens, inputs):
    torch.compiler.reset()
    eager, ours = model_pair("gemma2")
    ours.compile(backend="aot_eager", fullgraph=True)
    packed = {"position_ids": POSITIONS, "use_cache": False}
    assert_close(step(ours, tokens, **packed, **inputs)[0], step(eager, tokens, **packed)[0])


def test_packed_sequences_after_earlier_tokens_are_refused(tokens):
    _, ours = model_pair("llama")
    cache = ours(tokens, use_cache=True).past_key_values
    with pytest.raises(ValueError, match="cu_seq_lens_q with 11 queries and 22 keys"):
        ours(tokens, past_key_values=cache, **COLLATED)


@pytest.mark.parametrize("inputs", [{}, {"position_ids": POSITIONS}], ids=["batched", "packed"])
def test_dropout_acts_in_training_alone_and_survives_checkpointing(device, tokens, inputs):
    _, ours = model_pair("llama", device, attention_dropout=0.5)

    def gradients(seed):
        torch.manual_seed(seed)
        return step(ours, tokens, use_cache=False, **inputs)[0]

    first = gradients(1)
    with pytest.raises(AssertionError):
        assert_close(gradients(2), first)
    for reentrant in (False, True):
        ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_close(gradients(1), first)
    ours.eval()
    assert_close(gradients(1), gradients(2))


@pytest.mark.parametrize(("model_type", "capacity"), [("llama", 30), ("gemma2", None)], ids=["fixed", "ring"])
def test_a_backward_into_a_caches_storage_is_refused(tokens, model_type, capacity):
    _, ours = model_pair(model_type)
    cache = hf.Cache(ours.config, capacity)
    with torch.no_grad():
        ours(tokens, past_key_values=cache)
    with pytest.raises(NotImplementedError, match="for inference only"):
        step(ours, tokens, past_key_values=cache)


def prefix_gradients(model, cache, tokens):
    """With the first layer frozen, its new keys require no gradient but its stored ones do."""
    model.requires_grad_(False)
    prefix = torch.randn(2, 2, 2, 2, 3, 16, generator=torch.Generator().manual_seed(0)).requires_grad_()
    for layer, (keys, values) in enumerate(prefix):
        cache.update(keys, values, layer)
    model(tokens, past_key_values=cache).logits.square().sum().backward()
    return dict(enumerate(prefix.grad))


def test_a_growing_cache_passes_gradients_to_a_prefix(tokens):
    eager, ours = model_pair("llama")
    expected = prefix_gradients(eager, transformers.DynamicCache(config=eager.config), tokens)
    assert_close(prefix_gradients(ours, hf.Cache(ours.config), tokens), expected)


@pytest.mark.parametrize(
    ("model_type", "kind"), [("llama", {"capacity": 30}), ("llama", {"quantize": "int8"}), ("gemma2", {})], ids=str
)
def test_other_layers_refuse_the_gradient_of_a_prefix(tokens, model_type, kind):
    _, ours = model_pair(model_type)
    with pytest.raises(NotImplementedError):
        prefix_gradients(ours, hf.Cache(ours.config, **kind), tokens)


def test_a_growing_cache_keeps_the_keys_that_an_earlier_chunks_backward_needs(tokens):
    gradients = []
    for model, make_cache in zip(model_pair("llama"), (transformers.DynamicCache, hf.Cache), strict=True):
        weight = model.requires_grad_(False).model.layers[0].self_attn.q_proj.weight.requires_grad_()
        cache = make_cache(config=model.config)
        sum(model(chunk, past_key_values=cache).logits.square().sum() for chunk in tokens.split(6, dim=1)).backward()
        gradients.append({"q_proj": weight.grad})
    assert_close(*gradients)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_no_graph_hangs_on_a_caches_buffers(tokens, quantize):
    _, ours = model_pair("gemma2")
    cache = hf.Cache(ours.config, 30, quantize)
    for chunk in tokens.split(10, dim=1):
        ours(chunk, past_key_values=cache)
    assert not [buffer for layer in cache.layers for buffer in layer.store.buffers() if buffer.requires_grad]
    assert copy.deepcopy(cache).get_seq_length() == 11


@pytest.mark.parametrize("inputs", [{}, {"attention_mask": torch.ones(2, 11)}], ids=["varlen", "as a mask"])
def test_starts_that_cover_only_part_of_the_batch_are_refused_or_give_nan(device, tokens, inputs):
    _, ours = model_pair("llama", device)
    given = inputs | {"input_ids": tokens, "cu_seq_lens_q": STARTS[:3]}
    given = {name: tensor.to(device) for name, tensor in given.items()}
    if device == "cpu":
        with pytest.raises(ValueError, match=r"cu_seq_lens_q ends at 11, but it must cover .* 2 x 11 tokens"):
            ours(**given, use_cache=False)
        torch.compiler.reset()
        ours.compile(backend="eager", fullgraph=True)
    assert ours(**given, use_cache=False).logits.isnan().all()
