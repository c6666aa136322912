"""What a mask, or the lack of one, means to the transformers adapter. Eager attention is the definition."""

import copy

import pytest
import torch
import transformers
from support.hf import HOLES, Spy, assert_close, eager, ours
from support.tiny_models import VOCABULARY, WINDOW, generated_logits, left_padded, tiny_model
from transformers import masking_utils

from torch_fm_attn import hf, prepare_mask
from torch_fm_attn._dispatch.prepared_mask import mask_tensor

LEFT = torch.tensor([[0] * 3 + [1] * 6, [1] * 9])
RESTARTS = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 0, 1]] * 2)
SHARED_KV = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
attend = transformers.AttentionInterface()["fm_attn"]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def masks(kind="create_sliding_window_causal_mask", padding=LEFT, earlier=0, **more):
    """Ours, and eager attention's."""
    made = []
    for attention in ("fm_attn", "eager"):
        config = transformers.MistralConfig(num_hidden_layers=1, sliding_window=3, attn_implementation=attention)
        config.attention_chunk_size, cache = 4, None
        if earlier:
            cache = transformers.DynamicCache(config=config)
            cache.update(*torch.ones(2, 2, 1, earlier, 8), 0)
        made.append(getattr(masking_utils, kind)(config, torch.ones(2, 9 - earlier, 8), padding, cache, **more))
    return made


def before_each_layer(model, change):
    def hook(layer, arguments, keywords):
        return arguments, keywords | {"attention_mask": change(keywords["attention_mask"])}

    for layer in model.model.layers:
        layer.register_forward_pre_hook(hook, with_kwargs=True)
    return model


@pytest.mark.parametrize(
    "how",
    [{"padding": None}, {"padding": LEFT}, {"padding": HOLES}, {"padding": HOLES, "earlier": 5}],
    ids=["plain", "left-padded", "holes", "after earlier tokens"],
)
@pytest.mark.parametrize("kind", ["causal", "sliding_window_causal", "chunked_causal", "bidirectional_sliding_window"])
def test_a_mask_becomes_eager_attentions_tensor(kind, how):
    if "bidirectional" in kind and "earlier" in how:
        how = {"padding": HOLES, "and_mask_function": lambda batch, head, query, key: key != 3}
    mask, expected = masks(f"create_{kind}_mask", **how)
    assert (mask.shape, mask.dtype, mask.device) == (expected.shape, expected.dtype, expected.device)
    assert torch.equal(mask, expected)


def test_a_packed_mask_becomes_eager_attentions_tensor():
    assert torch.equal(*masks(padding=None, position_ids=RESTARTS))


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: mask[:, 0],
        lambda mask: mask[:, :, -2:, :] + 0,
        lambda mask: mask[:, :, :4],
        lambda mask: mask[..., 1:],
        lambda mask: mask == 0,
        lambda mask: 1 - mask / 2,
        lambda mask: torch.ones(1) + mask,
        lambda mask: torch.cat([mask, mask], dim=-1),
        lambda mask: torch.ones(9).add(other=mask),
        lambda mask: mask.to(torch.float64),
        lambda mask: mask.flip(-1).bool(),
        lambda mask: torch.tensor([len(mask), mask.dim(), mask.size(2), *mask.size()]),
    ],
)
def test_a_model_may_compute_with_its_mask(use):
    torch.testing.assert_close(*map(use, masks()), rtol=0, atol=0)


@pytest.mark.parametrize(
    "write",
    [
        lambda mask: mask.__setitem__((..., 0), 0.0),
        lambda mask: mask[..., 0].zero_(),
        lambda mask: mask[:, :, -2:].fill_(0),
        lambda mask: mask.clamp_(min=-1),
    ],
)
def test_what_a_model_writes_to_its_mask_counts(write):
    models = ours("mistral"), copy.deepcopy(eager("mistral"))
    written = (before_each_layer(model, lambda mask: (write(mask), mask)[1]) for model in models)
    assert_close(*(model(HOLES + 5).logits for model in written))


def test_computing_with_a_mask_compiles():
    torch.compiler.reset()
    models = ours("llama"), copy.deepcopy(eager("llama"))
    model, plain = (before_each_layer(model, lambda mask: torch.arange(9.0) + mask.clamp(min=-3)) for model in models)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(compiled(HOLES + 5, use_cache=False).logits, plain(HOLES + 5).logits)


def test_a_ring_has_no_mask_to_compute_with_and_takes_no_position_bias():
    model = before_each_layer(ours("mistral"), lambda mask: mask + 0)
    with pytest.raises(ValueError, match=r"'mistral' has a mask that the rings of hf\.Cache cannot take"):
        generated_logits(model, left_padded(9), 2, past_key_values=hf.Cache(model.config))
    model = ours("mistral")
    cache = hf.Cache(model.config)
    model(HOLES, attention_mask=HOLES, past_key_values=cache)
    step = {"attention_mask": torch.cat([HOLES, HOLES[:, :1]], dim=1), "position_bias": torch.ones(1, 1, 1, 1)}
    with pytest.raises(ValueError, match=r"a position bias, which the rings of hf\.Cache cannot take"):
        model(HOLES[:, :1], past_key_values=cache, **step)


@pytest.mark.parametrize(
    "how", [{"padding": HOLES}, {"padding": None, "position_ids": RESTARTS}], ids=["padded", "packed"]
)
def test_a_mask_moves_to_another_device_as_lengths(how):
    mask, _ = masks(**how)
    assert mask.to("cpu", non_blocking=True) is mask
    moved = mask.to("meta", non_blocking=True)
    held = [given for given in (*moved.options.values(), *(moved.packing or ())) if torch.is_tensor(given)]
    assert {given.device.type for given in (moved, *held)} == {"meta"} and len(held) == 2


def test_layers_on_two_devices(gpu):
    """The hook does what accelerate's does for a `device_map`."""

    def sent(given, device):
        if isinstance(given, dict):
            return dict(zip(given, sent(tuple(given.values()), device), strict=True))
        if isinstance(given, tuple):
            return tuple(sent(one, device) for one in given)
        return given.to(device, non_blocking=False) if hasattr(given, "to") else given

    model = ours("gemma2")
    last = model.model.layers[1].to(gpu)
    last.register_forward_pre_hook(lambda _, *given: sent(given, gpu), with_kwargs=True)
    last.register_forward_hook(lambda _, __, result: sent(result, "cpu"))
    inputs = left_padded(11)
    assert_close(generated_logits(model, inputs, 3), generated_logits(eager("gemma2"), inputs, 3))


@pytest.mark.parametrize("kept", [1, 3])
def test_gemma_4_with_shared_keys_keeps_its_lengths(kept):
    plain, inputs = tiny_model("gemma4_text", **SHARED_KV), left_padded(11)
    model = hf.enable(copy.deepcopy(plain))
    with Spy() as spy:
        assert_close(model(**inputs, logits_to_keep=kept).logits, plain(**inputs).logits[:, -kept:])
    assert [call.get("mask") for call in spy.calls] == [None] * 4
    for cache in (None, hf.Cache(model.config)):
        assert_close(generated_logits(model, inputs, 3, past_key_values=cache), generated_logits(plain, inputs, 3))


@pytest.mark.long
def test_gemma_4_with_shared_keys_compiles():
    torch.compiler.reset()
    plain = tiny_model("gemma4_text", **SHARED_KV)
    model = torch.compile(hf.enable(copy.deepcopy(plain)), backend="eager", fullgraph=True)
    for tokens in (9, 11, 13):
        inputs = left_padded(tokens) | {"logits_to_keep": 2, "use_cache": False}
        assert_close(model(**inputs).logits, plain(**inputs).logits)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_bidirectional_window_travels_as_a_window(is_compiled):
    torch.compiler.reset()
    plain = tiny_model("modernbert", "eager", transformers.AutoModel, local_attention=WINDOW)
    model, windows = hf.enable(copy.deepcopy(plain)), []

    def note(layer, arguments, keywords):
        options = keywords["attention_mask"].options
        windows.append((options.get("window_size"), options["mask"].shape))

    for layer in model.layers:
        layer.register_forward_pre_hook(note, with_kwargs=True)
    model = torch.compile(model, backend="eager", fullgraph=True) if is_compiled else model
    assert_close(*(one(HOLES + 5, attention_mask=HOLES).last_hidden_state for one in (model, plain)))
    assert windows == [(None, (2, 1, 1, 9)), ((3, 3), (2, 1, 1, 9))]


def test_a_bidirectional_window_with_no_padding_needs_no_mask(device):
    plain = tiny_model("modernbert", "eager", transformers.AutoModel, local_attention=WINDOW)
    tokens = torch.randint(2, VOCABULARY, (2, 20))
    with Spy() as spy:
        found = hf.enable(copy.deepcopy(plain).to(device))(tokens.to(device)).last_hidden_state
    assert_close(found, plain(tokens).last_hidden_state)
    assert [(call.get("mask"), call.get("window_right", -1)) for call in spy.calls] == [(None, -1), (None, 3)]


@pytest.mark.parametrize("image_tokens", [5, 9, 17])
def test_cross_attention_with_no_mask_sees_the_whole_image(image_tokens):
    config = transformers.MllamaTextConfig(
        **{"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2},
        **{"num_hidden_layers": 2, "cross_attention_layers": [1], "vocab_size": VOCABULARY, "pad_token_id": 0},
        initializer_range=0.2,
        attn_implementation="eager",
    )
    plain = transformers.MllamaTextModel(config).eval()
    plain.layers[1].cross_attn_attn_gate.fill_(1)
    inputs = {"input_ids": HOLES + 5, "cross_attention_states": torch.randn(2, image_tokens, 64)}
    assert_close(hf.enable(copy.deepcopy(plain))(**inputs).last_hidden_state, plain(**inputs).last_hidden_state)


def test_a_causal_layer_that_gets_no_mask_is_causal():
    model = before_each_layer(ours("llama"), lambda mask: None)
    assert_close(model(HOLES + 5).logits, eager("llama")(HOLES + 5).logits)


def test_a_bidirectional_mask_overrides_is_causal_and_needs_no_tensor():
    model, plain = ours("llama"), copy.deepcopy(eager("llama"))
    model.config.is_causal = plain.config.is_causal = False
    assert model.model.layers[0].self_attn.is_causal
    with Spy() as spy:
        assert_close(model(HOLES + 5).logits, plain(HOLES + 5).logits)
    assert [call.get("mask") for call in spy.calls] == [None] * 2


def test_a_mask_is_no_tensor_until_it_is_computed_with():
    mask, _ = masks()
    assert not torch.is_tensor(mask)
    assert torch.is_tensor(mask.clone())


@pytest.mark.parametrize(
    ("attribute", "keyword", "is_causal"),
    [(None, None, False), (True, None, True), (True, False, False), (None, True, True)],
)
def test_a_layer_with_no_mask_is_causal_only_if_it_says_so(attribute, keyword, is_causal):
    layer, (q, k, v) = torch.nn.Identity(), torch.randn(3, 2, 2, 5, 8)
    if attribute is not None:
        layer.is_causal = attribute
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
    assert_close(attend(layer, q, k, v, None, is_causal=keyword)[0], expected.transpose(1, 2))


@pytest.mark.parametrize(
    ("batch", "mask_shape", "dropout"),
    [(2, (5, 7), 0), (2, (4, 5, 7), 0), (2, (7,), 0), (1, (2, 1, 1, 7), 0), (2, (2, 4, 5, 7), 0.5)],
    ids=["2-D mask", "3-D mask", "1-D mask", "one batch of queries", "dropout outside training"],
)
def test_arguments_mean_what_they_mean_to_eager_attention(batch, mask_shape, dropout):
    given = (
        torch.nn.Identity().eval(),
        torch.randn(batch, 4, 5, 8),
        *torch.randn(2, 2, 4, 7, 8),
        torch.randn(mask_shape),
    )
    expected, _ = transformers.models.bert.modeling_bert.eager_attention_forward(*given, dropout=dropout)
    assert_close(attend(*given, dropout=dropout)[0], expected)


def test_a_mask_for_one_query_broadcasts_as_its_tensor_does():
    given = torch.nn.Identity(), torch.randn(2, 4, 3, 8), *torch.randn(2, 2, 4, 3, 8)
    assert_close(*(attend(*given, mask)[0] for mask in masks(earlier=8)))


def test_a_padding_mask_serves_any_number_of_queries_but_not_of_keys():
    mask, expected = masks("create_bidirectional_mask", HOLES)
    layer, q, (k, v) = torch.nn.Identity(), torch.randn(2, 4, 3, 8), torch.randn(2, 2, 4, 9, 8)
    assert_close(attend(layer, q, k, v, mask)[0], attend(layer, q, k, v, expected[:, :, :1])[0])
    with pytest.raises(ValueError, match="Identity has 3 keys and a mask for 9"):
        attend(layer, q, q, q, mask)


def test_a_padding_mask_that_was_never_expanded_is_refused():
    with pytest.raises(ValueError, match="Identity passes a mask that is neither a 4-D tensor nor a float one"):
        attend(torch.nn.Identity(), *torch.randn(3, 2, 2, 9, 8), HOLES)


def test_all_layers_share_one_prepared_mask(monkeypatch):
    prepared = []
    monkeypatch.setattr(hf._stand_in, "prepare_mask", lambda mask: prepared.append(prepare_mask(mask)) or prepared[-1])
    model, tokens = ours("llama"), torch.randint(2, VOCABULARY, HOLES.shape)
    with Spy() as spy:
        model(tokens, attention_mask=HOLES)
    assert len(prepared) == 1 < len(spy.calls)
    assert all(call["mask"] is mask_tensor("mask", prepared[0]) for call in spy.calls)
