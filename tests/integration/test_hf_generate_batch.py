"""`generate_batch` on an enabled model, against eager attention on each request alone."""

import pytest
import torch
import transformers
from support import long_case, long_if_simulated
from support.hf import eager, ours
from support.tiny_models import VOCABULARY

from torch_fm_attn.hf import _continuous_batching


def generated(model, prompts, **settings):
    """Prompts come in chunks, and decoded tokens share a step with them."""
    sizes = {"num_blocks": 32, "max_batch_tokens": 16, "return_logprobs": True} | settings
    return list(
        model.generate_batch(
            prompts,
            generation_config=transformers.GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=-1),
            continuous_batching_config=transformers.ContinuousBatchingConfig(**sizes),
            progress_bar=False,
        ).values()
    )


def assert_as_alone(results, model_type):
    for result in results:
        assert result.error is None and len(result.generated_tokens) == 8
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens])
        with torch.no_grad():
            expected = eager(model_type)(tokens).logits[0, -9:-1].log_softmax(-1)
        assert result.generated_tokens == expected.argmax(-1).tolist()
        torch.testing.assert_close(torch.tensor(result.logprobs), expected.amax(-1), rtol=0, atol=2e-4)


def random_prompts():
    return [torch.randint(2, VOCABULARY, (length,)).tolist() for length in (3, 21, 1, 9)]


# Between them they have GQA, a window on all layers or some, softcap and sinks.
@pytest.mark.parametrize(
    "model_type", [long_if_simulated("gemma2"), *map(long_case, ("llama", "mistral", "gpt_oss", "qwen3"))]
)
def test_each_request_gets_what_it_gets_alone_with_no_mask(device, model_type, monkeypatch):
    model, calls, masks, attend = ours(model_type, device), [], [], _continuous_batching.varlen_attention
    monkeypatch.setattr(_continuous_batching, "varlen_attention", lambda *a, **k: calls.append(1) or attend(*a, **k))
    model.register_forward_pre_hook(lambda _, __, named: masks.append(named["attention_mask"]), with_kwargs=True)
    results = generated(model, random_prompts())
    assert len(results) == 4 and len(calls) >= 16 and masks and all(mask is None for mask in masks)
    assert_as_alone(results, model_type)
    assert model.config._attn_implementation == "fm_attn"


def test_a_layer_with_a_mask_of_its_own_is_refused():
    (result,) = generated(ours("doge"), [[3, 4, 5]])
    assert "DogeAttention has a mask or bias of its own" in result.error


def test_with_cuda_graphs(cuda):
    results = generated(ours("gemma2", cuda), random_prompts(), use_cuda_graph=True)
    assert len(results) == 4
    assert_as_alone(results, "gemma2")
