"""SmolLM2 answers a prompt, with its attention computed by torch_fm_attn. The first run downloads about 270 MB."""

import argparse
import inspect

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from torch_fm_attn import hf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--device", default=torch.accelerator.current_accelerator(check_available=True) or "cpu")
    parser.add_argument("--tokens", type=int, default=100, help="the longest answer")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = hf.enable(AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device))
    chat = [{"role": "user", "content": options.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(options.device)
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    # Older releases of transformers call this keyword past_key_values.
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    inputs[keyword] = hf.Cache(model.config)
    model.generate(**inputs, max_new_tokens=options.tokens, do_sample=False, streamer=streamer)


if __name__ == "__main__":
    main()
