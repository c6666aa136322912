"""`python -m torch_fm_attn tune`, and the workloads and clock that the benchmarks share with it."""
