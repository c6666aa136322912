"""The drop-in for stock SDPA, and `activate`, which routes stock calls to it."""
