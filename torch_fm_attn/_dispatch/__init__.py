"""From Python arguments to the ops. Importing this package registers the ops' fake and autograd rules."""

from . import autograd, fakes  # noqa: F401
