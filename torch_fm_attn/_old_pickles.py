"""Answers for the private modules that the first release's pickles name. `KVCache.__setstate__` upgrades the state."""

import sys
from types import ModuleType
from typing import Any

_PUBLIC_NAMES_WERE_IN = ("activate", "attention", "cache", "drop_in", "explain", "merge", "paged", "varlen")


class _Dropped:
    """Stands for an object that an upgraded cache does without."""

    def __new__(cls, *fields: object) -> "_Dropped":
        return super().__new__(cls)


def answer_for_old_modules(public: dict[str, Any]) -> None:
    names = ModuleType(__name__)
    vars(names).update(public, KVStore=public["KVCache"], HostCopy=_Dropped, Ring=_Dropped, UsualStep=_Dropped)
    for module in (*_PUBLIC_NAMES_WERE_IN, "store", "counter", "ring", "usual_step"):
        sys.modules[f"{__package__}._{module}"] = names
