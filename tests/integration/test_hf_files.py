"""`hf.Cache.save` and `hf.Cache.load`."""

import copy

import pytest
import torch
from support.hf import eager, ours
from support.tiny_models import VOCABULARY, generated_logits, tiny_model

import torch_fm_attn as fa
from torch_fm_attn import hf


@pytest.fixture
def path(tmp_path):
    return tmp_path / "prompt.safetensors"


def prompted(model, tokens, **kind):
    cache = hf.Cache(model.config, **kind)
    with torch.no_grad():
        model(tokens.to(model.device), past_key_values=cache)
    return cache


@pytest.mark.parametrize("kind", [{}, {"capacity": 60}, {"quantize": ("int8", "int4")}], ids=str)
@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_generation_continues_from_a_file(model_type, kind, path):
    model, tokens = ours(model_type), torch.randint(2, VOCABULARY, (2, 33))
    cache = prompted(model, tokens[:, :30], **kind)
    cache.save(path)
    loaded = hf.Cache.load(path, model.config)
    assert [type(layer) for layer in loaded.layers] == [type(layer) for layer in cache.layers]
    found, expected = (
        generated_logits(model, {"input_ids": tokens}, 20, past_key_values=each) for each in (loaded, cache)
    )
    assert torch.equal(found, expected)


def test_a_prompt_from_the_cpu_continues_on_a_gpu(gpu, path):
    tokens = torch.randint(2, VOCABULARY, (1, 13))
    prompted(ours("gemma2"), tokens[:, :12]).save(path)
    model = ours("gemma2", gpu)
    found = generated_logits(
        model, {"input_ids": tokens}, 2, past_key_values=hf.Cache.load(path, model.config, device=gpu)
    )
    torch.testing.assert_close(
        found.cpu(), generated_logits(eager("gemma2"), {"input_ids": tokens}, 2), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("kind", [{}, {"capacity": 60}], ids=str)
def test_edits_and_crops_are_saved(kind, path):
    model = ours("llama")
    cache = prompted(model, torch.randint(2, VOCABULARY, (1, 9)), **kind)
    cache.crop(-2)
    cache.layers[1].values = cache.layers[1].values * 0.5
    cache.save(path)
    for found, expected in zip(hf.Cache.load(path, model.config), cache, strict=True):
        assert found[0].shape[2] == 7 and torch.equal(found[1], expected[1])


@pytest.mark.parametrize(("saved", "loaded"), [(None, 60), (31, None), (31, 60)])
def test_another_capacity_and_dtype(saved, loaded, path):
    model, tokens = ours("gemma2"), torch.randint(2, VOCABULARY, (1, 33))
    expected = generated_logits(model, {"input_ids": tokens}, 5)
    prompted(copy.deepcopy(model).half(), tokens[:, :30], capacity=saved).save(path)
    cache = hf.Cache.load(path, model.config, dtype=torch.float32, capacity=loaded)
    found = generated_logits(model, {"input_ids": tokens}, 5, past_key_values=cache)
    assert cache.max_cache_len == (loaded or -1)
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0.02 * expected.abs().max().item())


def test_an_unused_cache(path):
    config = ours("gemma2").config
    hf.Cache(config, 9).save(path)
    loaded = hf.Cache.load(path, config)
    assert (loaded.get_seq_length(), loaded.max_cache_len) == (0, 9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, "num_layers="),
        ({"num_key_value_heads": 1}, "num_key_value_heads="),
        ({"head_dim": 8}, "head_dim="),
    ],
    ids=str,
)
def test_another_models_file_is_refused(changes, message, path):
    model = ours("llama")
    prompted(model, torch.ones(1, 3, dtype=torch.long)).save(path)
    other = copy.deepcopy(model.config)
    other.update(changes)
    with pytest.raises(ValueError, match=f"is for a model with {message}"):
        hf.Cache.load(path, other)


def test_each_class_names_the_others_files(path):
    config = ours("llama").config
    hf.Cache(config).save(path)
    with pytest.raises(ValueError, match=r"hf\.Cache\.load"):
        fa.KVCache.load(path)
    fa.KVCache(1, 1, 8).save(path)
    with pytest.raises(ValueError, match=r"KVCache\.load"):
        hf.Cache.load(path, config)


def test_a_layer_that_cannot_be_stored_is_named_before_anything_is_written(path):
    with pytest.raises(ValueError, match="layer 0 is a LinearAttention"):
        hf.Cache(tiny_model("qwen3_5_text").config).save(path)
    assert not path.exists()
