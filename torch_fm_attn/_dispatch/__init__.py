"""From Python arguments to the ops. Importing this package registers the ops' rules, all but DTensor's."""

from . import autograd, fakes, flops, inference_only, vmap  # noqa: F401
