"""The transformers adapter. Logits are compared, since a wrong attention can still pick the same tokens."""

import pytest
import torch
from support import SIMULATED
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from torch_fm_attn import hf

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tiny(model_type, attention="eager", **changes):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 50, "head_dim": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": None}
    config = AutoConfig.for_model(model_type, **sizes, **heads | changes, initializer_range=0.2, eos_token_id=None)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def generated_logits(model, prompt, steps, **options):
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    return torch.stack(model.generate(prompt.to(model.device), max_new_tokens=steps, **options).logits).cpu()


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("model_type", hf.SUPPORTED_MODELS)
def test_generation_matches_eager_attention(model_type, options):
    model, prompt = tiny(model_type), torch.randint(1, 50, (2, 9))
    expected = generated_logits(model, prompt, 6, **options)
    torch.testing.assert_close(generated_logits(hf.enable(model), prompt, 6, **options), expected, rtol=0, atol=1e-4)


def test_smollm2_matches_eager_attention(device):
    simulated = device == "mps" and SIMULATED
    text = "The capital of France is" if simulated else "Attention lets each token look back at earlier ones. " * 15
    prompt = AutoTokenizer.from_pretrained(SMOLLM2)(text, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        expected = model(prompt).logits, generated_logits(model, prompt, 3)
        hf.enable(model.to(device))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            prefilled = model(prompt.to(device)).logits.cpu()
    assert [event.name for event in profile.events()].count("fm_attn::attention") >= model.config.num_hidden_layers
    torch.testing.assert_close((prefilled, generated_logits(model, prompt, 3)), expected, rtol=0, atol=1e-3)


def test_an_untested_architecture_is_refused_either_way():
    with pytest.raises(ValueError, match="'gemma2'"):
        hf.enable(tiny("gemma2", sliding_window=4))
    with pytest.raises(ValueError, match="'gemma2'"):
        tiny("gemma2", "fm_attn", sliding_window=4)(torch.ones(1, 3, dtype=torch.long))


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, {"attention_mask": torch.tensor([[0, 1, 1]])}, "unpadded"),
        ({}, {"attention_mask": torch.ones(1, 1, 3, 3, dtype=torch.bool)}, "ready-made"),
        ({}, {"position_ids": torch.tensor([[0, 1, 0]]), "use_cache": False}, "packing"),
        ({}, {"output_attentions": True}, "output_attentions"),
        ({"sliding_window": 2}, {}, "window"),
        ({"attention_dropout": 0.1}, {}, "dropout=0.1"),
    ],
)
def test_what_would_come_out_wrong_is_refused(changes, arguments, message):
    with pytest.raises(ValueError, match=message):
        tiny("mistral", "fm_attn", **changes).train()(torch.ones(1, 3, dtype=torch.long), **arguments)
