"""What the tests of the transformers adapter share."""

import copy
import functools

import torch
import transformers
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from support.tiny_models import VOCABULARY, left_padded, tiny_model
from torch_fm_attn import hf

CHANGES = {"gemma2": {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4}}  # so that the cap matters
STEPS = 20  # with the prompt, enough to wrap a ring

HOLES = torch.tensor([[1, 0, 1, 1, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1, 1, 1]])

MODES = {
    "greedy": {},
    "left-padded": {},
    "beam": {"num_beams": 2},
    "prompt-lookup": {"prompt_lookup_num_tokens": 4},
    "chunked": {"prefill_chunk_size": 4},
    "static": {"cache_implementation": "static"},
}


def assert_close(logits, expected):
    torch.testing.assert_close(logits.cpu(), expected, rtol=0, atol=2e-4 * expected.abs().max().item())


@functools.cache
def eager(model_type):
    return tiny_model(model_type, **CHANGES.get(model_type, {}))


def ours(model_type, device="cpu"):
    return hf.enable(copy.deepcopy(eager(model_type)).to(device))


def prompt_for(mode):
    if mode in ("left-padded", "beam", "static"):
        return left_padded(11)
    return {"input_ids": torch.randint(2, VOCABULARY, (1, 4)).repeat(1, 3)}  # repeats give prompt lookup a draft


def compiling_afresh(backend, fullgraph=True):
    """Options with which `generate` compiles its decode step on any device. Dynamo's counters start from zero."""
    torch.compiler.reset()
    counters.clear()
    config = transformers.CompileConfig(fullgraph=fullgraph, backend=backend, mode=None)
    config._compile_all_devices = True
    return {"compile_config": config, "disable_compile": False}


class Spy(TorchDispatchMode):
    """Notes each op's name, and the attention op's arguments."""

    def __init__(self):
        super().__init__()
        self.names, self.calls = [], []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        self.names.append(op.name())
        if op.name() == "fm_attn::attention":
            self.calls.append(dict(zip((argument.name for argument in op._schema.arguments), arguments, strict=False)))
        result = op(*arguments, **(keywords or {}))
        if torch.is_tensor(result) and result.is_cpu and any(torch.is_tensor(x) and not x.is_cpu for x in arguments):
            self.names.append("a copy to the host")
        return result
