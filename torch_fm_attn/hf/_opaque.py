"""What travels through a model in place of a tensor, from our mask function or cache to our attention."""

from typing import Any, NoReturn

from .._compat.pytorch import leaves_of


class Touched(AttributeError, ValueError):
    """It is an AttributeError too, so that `hasattr` still works."""


class Opaque:
    """A model that computes with it is refused, as it could misread one."""

    offence: str  # what such a model does, and what it therefore cannot use

    def __init__(self, model_type: str) -> None:
        self.model_type = model_type

    def _refuse(self, *operands: object) -> NoReturn:
        raise Touched(f"model type {self.model_type!r} {self.offence}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or name == "model_type":
            raise AttributeError(name)
        self._refuse()

    __getitem__ = __invert__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __setitem__ = __and__ = __rand__ = __or__ = __ror__ = __lt__ = __gt__ = __matmul__ = __rmatmul__ = _refuse

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> NoReturn:
        operands = leaves_of((arguments, keywords))
        next(operand for operand in operands if isinstance(operand, cls))._refuse()
