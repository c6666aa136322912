"""`python -m torch_fm_attn run`, which runs a program with `activate()` on."""
