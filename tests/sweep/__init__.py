"""What `architectures.py` is made of: a tiny config, a model, inputs that it takes, and a verdict."""
