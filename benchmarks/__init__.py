"""Times torch_fm_attn beside stock PyTorch. Run `python -m benchmarks`."""
