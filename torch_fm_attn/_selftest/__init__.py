"""`python -m torch_fm_attn check`, and the error bounds that the tests share with it."""
