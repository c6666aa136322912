"""FlexAttention: its functions are traced into a program, which the kernels run."""
