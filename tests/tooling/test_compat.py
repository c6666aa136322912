"""Each private name of another library still does what we use it for. After an upgrade, look here first.

DTensor's names are tested by integration/test_distributed.py, which needs several processes, and Inductor's by
`test_compiled_with_both_caches_in_one_tensor_and_a_changing_int`. integration/test_activate.py tests those of SDPA.
"""

import types

import pytest
import torch
import transformers
from support import needs_jit_trace
from support.tiny_models import tiny_model
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import masking_utils
from transformers.models.llama import modeling_llama
from transformers.models.sam import modeling_sam

import torch_fm_attn.hf  # noqa: F401  (hooks into the loading of models)
from torch_fm_attn._compat import hf, pytorch


def test_gradient_queries():
    leaf, plain = torch.ones(2, requires_grad=True), torch.ones(2)
    assert [pytorch.any_requires_grad(plain, None, 3, last) for last in (leaf, plain)] == [True, False]
    with pytorch.below_autograd():
        assert not (leaf * 2).requires_grad
    with forward_ad.dual_level():
        assert pytorch.is_in_forward_mode()
    assert not pytorch.is_in_forward_mode()


def test_transforms_and_tracers_are_noticed():
    seen = []

    def note(x):
        seen.append((pytorch.is_traced(), pytorch.is_in_gradient_transform(), pytorch.is_only_mapped()))
        return x.sum()

    for wrapped in (note, torch.vmap(note), torch.func.grad(note), make_fx(note)):
        wrapped(torch.ones(2))
    assert seen == [(False, False, False), (True, False, True), (True, True, False), (True, False, False)]


@needs_jit_trace
@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_noticed():
    seen = [pytorch.is_jit_traced()]
    torch.jit.trace(lambda x: seen.append(pytorch.is_jit_traced()) or x + 1, torch.ones(1), check_trace=False)
    assert seen == [False, True]


def test_several_tensors_are_written_at_once():
    tensors = [torch.ones(2), torch.ones(3, dtype=torch.int8)]
    pytorch.copy_all(tensors, [tensor * 3 for tensor in tensors])
    assert [tensor.sum().item() for tensor in tensors] == [6, 9]
    pytorch.zero_all(tensors)
    assert not any(tensor.any() for tensor in tensors)


def test_writes_and_views_are_counted():
    tensor = torch.ones(4)
    assert (pytorch.version_of(tensor), pytorch.count_tensors_sharing(tensor)) == (0, 1)
    view = tensor[1:].add_(1)
    assert (pytorch.version_of(tensor), pytorch.count_tensors_sharing(view)) == (1, 2)
    with torch.inference_mode():
        assert pytorch.version_of(torch.ones(1)) is None


def test_ops_and_libraries():
    library = torch.library.Library("fm_attn_test", "DEF")
    library.define("twice(Tensor x, int unused=0) -> Tensor")
    library.impl("twice", lambda x, unused=0: 2 * x, "CPU")
    op = torch.ops.fm_attn_test.twice.default
    assert (pytorch.argument_names(op), pytorch.without_wrapper(op)(torch.ones(())).item()) == (["x", "unused"], 2)
    pytorch.unregister(library)
    assert not hasattr(torch.ops.fm_attn_test, "twice")
    assert pytorch.leaves_of(([1], {"a": (2,)})) == [1, 2]
    assert pytorch.map_leaves(str, ([1], {"a": (2,)})) == (["1"], {"a": ("2",)})


def test_a_symbolic_size_has_an_example():
    mode = FakeTensorMode(shape_env=torch.fx.experimental.symbolic_shapes.ShapeEnv())
    size = mode.from_tensor(torch.ones(7), static_shapes=False).shape[0]
    assert (type(size), pytorch.example_of(size)) == (torch.SymInt, 7)


def test_dynamo_is_told():
    tensor = torch.ones(1)
    pytorch.mark_static_address(tensor)
    assert tensor._dynamo_static_input_type
    with pytest.raises(Exception, match="the reason"):
        torch.compile(lambda x: pytorch.break_graph("the reason"), backend="eager", fullgraph=True)(tensor)


def test_a_module_has_a_say_in_its_conversion():
    class Negating(pytorch.BufferModule):
        def _convert_buffers(self, convert, drops_contents):
            self.numbers = -convert(self.numbers)
            seen.append(drops_contents)

        def _on_assigning_load(self):
            seen.append("assigned")

    module, seen = Negating(), []
    module.register_buffer("numbers", torch.ones(1), persistent=False)
    model = torch.nn.Sequential(module)
    converted = model.half()[0]._buffer_table()["numbers"]
    assert (converted.dtype, converted.item()) == (torch.float16, -1)
    model.to_empty(device="cpu")
    for assign in (False, True):
        model.load_state_dict({}, assign=assign)
    assert seen == [False, True, "assigned"]


def test_what_models_declare():
    assert hf.attention_of(transformers.LlamaConfig(attn_implementation="eager")) == "eager"
    assert [hf.supports_sdpa(model) for model in (transformers.LlamaModel, transformers.BloomModel)] == [True, False]
    layers = modeling_llama.LlamaAttention, modeling_llama.LlamaDecoderLayer, modeling_sam.SamVisionAttention
    assert [hf.uses_attention_interface(layer) for layer in layers] == [True, False, False]
    assert [table["sdpa"] for table in hf.attention_tables(layers[2])] == [modeling_sam.SamVisionSdpaAttention]
    config = transformers.LlavaConfig()
    hf.set_attention(types.SimpleNamespace(modules=lambda: [types.SimpleNamespace(config=config)]), "fm_attn")
    assert hf.attention_of(config.vision_config) == "fm_attn"
    with pytest.raises(ValueError, match="computes attention itself"):
        transformers.BloomModel(transformers.BloomConfig(vocab_size=8, attn_implementation="fm_attn"))


def test_a_request_for_attention_weights_is_noticed():
    model, seen = tiny_model("gpt2"), []
    model.transformer.h[0].register_forward_hook(lambda *_: seen.append(hf.is_collecting_attention_weights()))
    for is_asked in (True, False):
        model(torch.ones(1, 2, dtype=torch.long), output_attentions=is_asked, output_hidden_states=True)
    assert seen == [True, False]


def test_mask_functions_are_recognized():
    causal, sliding = masking_utils.causal_mask_function, masking_utils.sliding_window_causal_mask_function(4)
    labels = torch.tensor([[0, 0, 1]])
    packed = masking_utils.and_masks(causal, masking_utils.packed_sequence_mask_function(labels))
    assert [hf.is_sliding(function) for function in (causal, sliding, packed)] == [False, True, False]
    assert [hf.may_be_sliding(function) for function in (causal, sliding)] == [False, True]
    both_ways = masking_utils.sliding_window_bidirectional_mask_function(4)
    assert [hf.is_bidirectional_sliding(function) for function in (sliding, both_ways, packed)] == [False, True, False]
    assert not hf.is_sliding(both_ways)
    assert hf.packing_in(sliding) is None
    found, within = hf.packing_in(packed)
    assert found is labels
    assert within is causal
