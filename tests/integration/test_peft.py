"""LoRA with peft, against eager attention."""

import copy

import peft
import pytest
import torch
from support import counted, long_if_simulated, on_device
from support.hf import assert_close, eager
from support.tiny_models import generated_logits, left_padded

from torch_fm_attn import hf


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=4, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def gradients_of(model, inputs):
    model.gradient_checkpointing_enable()
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"].cumsum(1) < 2, -100)
    model.train()(**inputs, labels=labels, use_cache=False).loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.eval().parameters() if weight.requires_grad])


@pytest.mark.parametrize("enable", [long_if_simulated("before wrapping"), long_if_simulated("after wrapping")])
def test_lora_trains_with_checkpointing_and_generates(device, enable):
    reference, model, inputs = with_lora(copy.deepcopy(eager("llama"))), copy.deepcopy(eager("llama")), left_padded(11)
    model = (with_lora(hf.enable(model)) if enable == "before wrapping" else hf.enable(with_lora(model))).to(device)
    with counted() as calls:
        gradients = gradients_of(model, on_device(inputs, device))
    assert calls.served == 4  # two layers, each recomputed
    assert_close(gradients, gradients_of(reference, inputs))
    logits = generated_logits(model, inputs, 3, past_key_values=hf.Cache(model.config))
    assert_close(logits, generated_logits(reference, inputs, 3))
