"""A timing model of the kernels for M1 to M4, on an H100. It finds cliffs, and does not predict a Mac's speed."""
