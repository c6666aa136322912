"""Which transformers models, and which of their keywords, the adapter takes."""

import copy
import io
import warnings

import pytest
import torch
import transformers
from support import long_case
from support.hf import HOLES, Spy, assert_close, eager, ours
from support.tiny_models import tiny_config, tiny_model
from sweep import configs, models, verdicts

from torch_fm_attn import hf

QUICK = "modernbert bart clip dinov2 wav2vec2 qwen2_5_vl mllama t5gemma2 bridgetower informer"
POPULAR = """
    bert roberta t5 whisper vit siglip siglip2 sam sam2 detr llava llava_next qwen2_vl qwen3_vl gemma3 gemma4 paligemma
    idefics idefics3 smolvlm mistral3 llama4 internvl qwen2_audio voxtral t5gemma deepseek_v32
"""
SAM_ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_dim": 32, "image_size": 64}
SAM_ENCODER |= {"window_size": 3, "global_attn_indexes": [1], "output_channels": 16}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", [*QUICK.split(), *map(long_case, POPULAR.split())])
def test_a_model_matches_its_eager_attention_and_reaches_the_kernels(model_type):
    found = verdicts.examine(model_type, models.class_names(model_type)[-1])
    assert found[0].word == "matches", found
    assert not verdicts.FAULTS & {verdict.word for verdict in found}


@pytest.mark.parametrize(
    ("fault", "word"),
    [
        (lambda *given, **keywords: hf.attend(*given[:4], None, **keywords), "WRONG"),
        (transformers.AttentionInterface()["sdpa"], "UNUSED"),
        (lambda *given, **keywords: 1 / 0, "CRASHED"),
    ],
)
def test_the_sweep_notices_a_fault(monkeypatch, fault, word):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "fm_attn", fault)
    assert verdicts.examine("bert", "BertModel")[0].word == word


def test_the_sweep_notices_a_dropped_softcap(monkeypatch):
    assert verdicts.examine("gemma2", "Gemma2Model")[0] == ("matches", "", "1/1 plain, 1/1 padded")
    monkeypatch.setitem(
        transformers.AttentionInterface._global_mapping,
        "fm_attn",
        lambda *given, softcap, **keywords: hf.attend(*given, **keywords),
    )
    assert verdicts.examine("gemma2", "Gemma2Model")[0].word == "WRONG"


def switched(model):
    model.set_attn_implementation("fm_attn")
    return model


def loaded(model):
    other = type(model)._from_config(copy.deepcopy(model.config), attn_implementation="fm_attn")
    other.load_state_dict(model.state_dict())
    return other.eval()


@pytest.fixture(params=[hf.enable, switched, loaded], ids=["enable", "switch", "load"])
def ask(request):
    """Each way to ask for this attention."""
    return request.param


def kernel_calls(model, *inputs):
    with torch.no_grad(), Spy() as spy:
        return model(*inputs)[0], len(spy.calls)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_sams_image_encoder_runs_here(ask, attention):
    config = transformers.SamVisionConfig(**SAM_ENCODER, attn_implementation=attention)
    plain, pixels = models.lively(transformers.SamVisionModel, config), torch.randn(2, 3, 64, 64)
    model = models.built(transformers.SamVisionModel, config, attention)
    model.load_state_dict(plain.state_dict())
    torch.save(copy.deepcopy(ask(model)), stored := io.BytesIO())
    model = torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    found, calls = kernel_calls(model, pixels)
    assert_close(found, plain(pixels)[0].detach())
    assert calls == 2
    model.set_attn_implementation("sdpa")
    assert kernel_calls(model, pixels)[1] == 0


@pytest.mark.long
def test_sams_image_encoder_compiles():
    torch.compiler.reset()
    plain = models.lively(transformers.SamVisionModel, transformers.SamVisionConfig(**SAM_ENCODER))
    model, pixels = hf.enable(copy.deepcopy(plain)), torch.randn(2, 3, 64, 64)
    with torch.no_grad():
        model.compile(backend="aot_eager", fullgraph=True)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            assert_close(model(pixels)[0], plain(pixels)[0])
    assert "fm_attn::attention" in {event.name for event in profile.events()}


@pytest.mark.parametrize(
    ("model_type", "class_name", "message"),
    [
        ("bloom", "BloomModel", "computes attention itself"),
        ("gpt_neo", "GPTNeoModel", "computes attention itself"),
        ("longt5", "LongT5EncoderModel", "computes attention itself"),
        ("resnet", "ResNetModel", "or has none"),
    ],
)
def test_a_model_that_would_never_reach_the_kernels_is_refused(ask, model_type, class_name, message):
    with torch.device("meta"):
        model = models.built(getattr(transformers, class_name), configs.tiny_config(model_type, True), "eager")
        with pytest.raises(ValueError, match=f"{class_name} .*'{model_type}'.* {message}"):
            ask(model)
    assert model.config._attn_implementation == "eager"


def test_a_model_whose_eager_attention_may_do_more_is_refused(ask, monkeypatch):
    model = copy.deepcopy(eager("llama"))
    monkeypatch.setattr(transformers.LlamaPreTrainedModel, "_supports_sdpa", False)
    with pytest.raises(ValueError, match=r"'llama'.* does not declare that a fused attention gives its results"):
        ask(model)
    assert model.config._attn_implementation == "eager"


def test_attention_weights_are_refused_however_they_are_asked_for():
    with pytest.raises(ValueError, match="GPT2Attention passes output_attentions"):  # which its model keeps from it
        ours("gpt2")(HOLES, output_attentions=True)
    sam = hf.enable(transformers.SamVisionModel(transformers.SamVisionConfig(**SAM_ENCODER)))
    with pytest.raises(ValueError, match="output_attentions"):
        sam(torch.ones(1, 3, 64, 64), output_attentions=True)
    with pytest.raises(ValueError, match="output_attentions in its config"):
        hf.enable(tiny_model("llama", output_attentions=True))


def test_the_layers_that_are_left_out_are_named(ask):
    model = models.lively(transformers.PegasusXModel, configs.tiny_config("pegasus_x", True))
    with pytest.warns(UserWarning, match="PegasusXModel .* except in PegasusXGlobalLocalAttention") as caught:
        ask(model)
    assert len([warning for warning in caught if "fm_attn" in str(warning.message)]) == 1


@pytest.mark.filterwarnings("ignore:.*except in Gemma4AudioAttention")
def test_a_part_that_is_left_out_gets_eager_attentions_mask():
    plain = models.lively(transformers.Gemma4Model, configs.tiny_config("gemma4", True))
    sound = torch.randn(2, 100, 128), torch.arange(100) < torch.tensor([[100], [60]])
    with torch.no_grad():
        assert_close(*(model.audio_tower(*sound)[0] for model in (hf.enable(copy.deepcopy(plain)), plain)))


def test_a_part_with_no_attention_is_no_obstacle(ask):
    class Both(transformers.LlamaModel):
        def __init__(self, config):
            super().__init__(config)
            small = {"hidden_sizes": [8], "depths": [1], "attn_implementation": config._attn_implementation}
            self.backbone = transformers.ResNetModel(transformers.ResNetConfig(**small))

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = ask(Both(tiny_config("llama", attn_implementation="eager")))
    assert kernel_calls(model, HOLES)[1] == 2


def test_one_part_alone_may_use_it():
    config = configs.tiny_config("clip", True)
    model = models.built(
        transformers.CLIPModel, config, {"": "eager", "text_config": "eager", "vision_config": "fm_attn"}
    )
    assert kernel_calls(model, HOLES, torch.randn(2, 3, 128, 128))[1] == 2
    model.set_attn_implementation({"text_config": "fm_attn"})
    assert kernel_calls(model, HOLES, torch.randn(2, 3, 128, 128))[1] == 4


def test_classes_with_no_source_file(ask):
    cell = {"__name__": "a_notebook"}
    exec(
        """
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaForCausalLM

class Attention(LlamaAttention):
    def forward(self, *arguments, **keywords):
        return super().forward(*arguments, **keywords)

class Model(LlamaForCausalLM):
    _can_set_attn_implementation_cached_value = None  # as it is until transformers has asked Llama's own class

    def __init__(self, config):
        super().__init__(config)
        for index, layer in enumerate(self.model.layers):
            layer.self_attn = Attention(config, index)
""",
        cell,
    )
    model = cell["Model"](tiny_config("llama", attn_implementation="eager")).eval()
    expected, _ = kernel_calls(model, HOLES)
    found, calls = kernel_calls(model := ask(model), HOLES)
    assert_close(found, expected)
    assert calls == 2
    model.set_attn_implementation("eager")
    found, calls = kernel_calls(model, HOLES)
    assert torch.equal(found, expected) and calls == 0


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_switching_back_restores_sams_layers(ask, attention):
    plain = models.built(transformers.SamModel, configs.tiny_config("sam", True), attention)
    model = ask(copy.deepcopy(plain))
    model.set_attn_implementation(attention)
    for layer, original in zip(model.modules(), plain.modules(), strict=True):
        assert type(layer) is type(original) and "forward" not in vars(layer)
        assert not hasattr(layer, "config") or layer.config._attn_implementation == attention


def test_switching_back_reaches_the_copies_of_t5s_config(ask):
    model = ask(models.lively(transformers.T5Model, configs.tiny_config("t5", True)))
    model.set_attn_implementation("eager")
    assert kernel_calls(model, HOLES, None, HOLES)[1] == 0


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has removed torch.jit.script")
def test_a_torchscript_child_is_no_obstacle():
    model = copy.deepcopy(eager("llama"))
    model.lm_head = torch.jit.script(model.lm_head)
    found, calls = kernel_calls(hf.enable(model), HOLES)
    assert_close(found, kernel_calls(eager("llama"), HOLES)[0])
    assert calls == 2


def test_a_part_that_would_be_refused_may_stay_on_eager_attention(monkeypatch):
    monkeypatch.setattr(transformers.CLIPVisionModel, "_supports_sdpa", False)
    config, parts = configs.tiny_config("llava", True), {"": "fm_attn", "text_config": "fm_attn"}
    model = models.built(transformers.LlavaModel, config, "eager")
    with pytest.raises(ValueError, match=r"CLIPVisionModel .* does not declare"):
        model.set_attn_implementation(parts | {"vision_config": "fm_attn"})
    assert kernel_calls(model, HOLES)[1] == 0
    model.set_attn_implementation(parts | {"vision_config": "eager"})
    for one in (model, models.built(transformers.LlavaModel, config, parts | {"vision_config": "eager"})):
        assert kernel_calls(one, HOLES)[1] == 2
        assert one.vision_tower.config._attn_implementation == "eager"


def test_a_model_that_never_calls_post_init_is_checked_too(ask):
    class Own(transformers.PreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.attention = torch.nn.MultiheadAttention(8, 2)

    with pytest.raises(ValueError, match=r"Own .* (computes attention itself|end its __init__ with self\.post_init)"):
        ask(Own(transformers.PreTrainedConfig(attn_implementation="eager")))


@pytest.mark.parametrize(
    "keyword",
    [
        {"mm_token_type_ids": HOLES},
        {"image_sizes": [(4, 4)]},
        {"special_tokens_mask": HOLES},
        {"interpolate_pos_encoding": True},
        {"return_loss": True},
        {"max_new_tokens": 3},
        {"output_attentions": False, "head_mask": None},
    ],
    ids=lambda keyword: next(iter(keyword)),
)
def test_a_keyword_that_changes_nothing_is_accepted(keyword):
    with torch.no_grad():
        assert_close(ours("llama")(HOLES, **keyword).logits, eager("llama")(HOLES).logits)


@pytest.mark.parametrize(
    "keyword",
    [{"output_attentions": True}, {"indices": HOLES}, {"sinks": HOLES}, {"head_mask": HOLES}, {"document_ids": HOLES}],
    ids=lambda keyword: next(iter(keyword)),
)
def test_any_other_keyword_is_refused_by_name(keyword):
    with pytest.raises(ValueError, match=f"LlamaAttention passes {next(iter(keyword))}"):
        ours("llama")(HOLES, **keyword)
