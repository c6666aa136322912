"""Pretrained models give the same results as with stock attention. The first run downloads them."""

import pydoc_data.topics
import runpy

import pytest
import torch
import transformers
from support import ROOT, SIMULATED
from support.tiny_models import generated_logits
from test_hf import Spy

from torch_fm_attn import hf

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def calls_of_ours(run):
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = run()
    return result, [event.name for event in profile.events()].count("fm_attn_internal::attention")


@pytest.mark.long
def test_smollm2(device):
    simulated = device == "mps" and SIMULATED
    text = "The capital of France is" if simulated else "Attention lets each token look back at earlier ones. " * 15
    inputs = {"input_ids": transformers.AutoTokenizer.from_pretrained(SMOLLM2)(text, return_tensors="pt").input_ids}
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        expected = model(**inputs).logits, generated_logits(model, inputs, 3)
    hf.enable(model.to(device))
    prefilled, calls = calls_of_ours(lambda: model(inputs["input_ids"].to(device)).logits.cpu())
    generated = generated_logits(model, inputs, 3, past_key_values=hf.Cache(model.config))
    assert calls >= model.config.num_hidden_layers
    torch.testing.assert_close((prefilled, generated), expected, rtol=0, atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize(("format", "most"), [("int8", 1.01), (("int8", "int4"), 1.01), ("int4", 1.04)], ids=str)
def test_a_quantized_cache_raises_smollm2s_perplexity_little(device, format, most):
    """On 4096 tokens of Python's reference manual, which comes with Python."""
    if device == "mps" and SIMULATED:
        pytest.skip("too much work for the simulator")
    text = "\n".join(pydoc_data.topics.topics[topic] for topic in ("execmodel", "objects", "exceptions", "types"))
    passages = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(text, return_tensors="pt").input_ids[0, :4096]
    model = hf.enable(transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).to(device))

    def perplexity(quantize):
        losses = []
        for passage in passages.view(2, 1, 2048).to(device):
            cache = hf.Cache(model.config, quantize=quantize)
            losses.append(model(passage, labels=passage, past_key_values=cache).loss.cpu())
        return torch.stack(losses).mean().exp().item()

    with torch.no_grad():
        plain = perplexity(None)
        with Spy() as spy:
            quantized = perplexity(format)
    print(f"perplexity {plain:.4f}, and {quantized:.4f} with {format}: {quantized / plain - 1:+.3%}")
    assert [call["v"].is_floating_point() for call in spy.calls] == [False] * 2 * model.config.num_hidden_layers
    assert quantized < most * plain


@pytest.mark.long
def test_fine_tuning_smollm2_follows_eager_attentions_loss_curve(device):
    if device == "mps" and SIMULATED:
        pytest.skip("too much work for the simulator")
    example = runpy.run_path(ROOT / "examples" / "finetune.py")
    texts = [f"The otter numbered {n} filed {n * n} forms, and then{' slept' * (n % 4)} swam home." for n in range(30)]
    documents = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(texts).input_ids

    def losses(attention):
        kind = {"dtype": torch.float32, "attn_implementation": attention}
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, **kind).to(device)
        return torch.tensor([*example["train"](model, example["packed_batches"](documents, 64), 20, 1e-4)])

    ours, expected = losses("fm_attn"), losses("eager")
    print(
        f"from {expected[0]:.3f} to {expected[-1]:.3f}; the largest difference is {(ours - expected).abs().max():.1e}"
    )
    assert expected[-1] < expected[0] - 1
    torch.testing.assert_close(ours, expected, rtol=0, atol=2e-3)


def test_minilm_on_a_padded_batch():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["A short one.", "A sentence that is a good deal longer, so that the other is padded."]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    stock, ours = (
        transformers.AutoModel.from_pretrained(name, attn_implementation=kind) for kind in ("sdpa", "fm_attn")
    )
    embedded, calls = calls_of_ours(lambda: ours(**inputs).last_hidden_state)
    assert calls >= ours.config.num_hidden_layers
    torch.testing.assert_close(embedded, stock(**inputs).last_hidden_state, rtol=0, atol=1e-4)


@pytest.mark.long
def test_whisper_transcribes_alike():
    name = "openai/whisper-tiny"
    seconds = torch.arange(32000) / 16000
    sound = (torch.sin(900 * seconds**2) * torch.sin(20 * seconds)).numpy()
    extract = transformers.WhisperFeatureExtractor.from_pretrained(name)
    inputs = dict(extract(sound, sampling_rate=16000, return_tensors="pt"))
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    expected = generated_logits(model, inputs, 4, language="en")
    logits, calls = calls_of_ours(lambda: generated_logits(hf.enable(model), inputs, 4, language="en"))
    assert calls >= model.config.encoder_layers + 2 * model.config.decoder_layers
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)
