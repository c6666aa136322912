// The schemas of torch.ops.fm_attn. Exported programs name them, so a released schema only grows, by arguments with
// defaults at its end. Fake and autograd rules are in torch_fm_attn/_rules.py and _autograd.py.
#include <torch/library.h>

#include "host/ops.h"

namespace fm {
namespace {

// One function serves every device, so that tensors on mixed devices get its error and not the dispatcher's.
void implement(torch::Library& library) {
  using Attention = After<checked_attention, attention>;
  using VarlenAttention = After<checked_varlen, varlen_attention>;
  using Backward = AfterSaved<checked_attention, attention_backward>;
  using VarlenBackward = AfterSaved<checked_varlen, varlen_attention_backward>;
  library.impl("attention", TORCH_FN(Attention::call));
  library.impl("varlen_attention", TORCH_FN(VarlenAttention::call));
  library.impl("attention_backward", TORCH_FN(Backward::call));
  library.impl("varlen_attention_backward", TORCH_FN(VarlenBackward::call));
  library.impl("cache_append", TORCH_FN(cache_append));
  library.impl("rotate", TORCH_FN(rotate));
  library.impl("kv_append", TORCH_FN(kv_append));
  library.impl("flash_decode", TORCH_FN(flash_decode));
  library.impl("flash_decode_reduce", TORCH_FN(flash_decode_reduce));
  library.impl("flash_prefill", TORCH_FN(flash_prefill));
}

}  // namespace

TORCH_LIBRARY(fm_attn, library) {
  library.set_python_module("torch_fm_attn._rules");
  const auto define = [&](const std::string& schema) { library.def(schema.c_str(), {at::Tag::pt2_compliant_tag}); };
  for (const auto& [name, arguments] :
       {std::pair{"attention", kAttentionSchema}, {"varlen_attention", kVarlenSchema}}) {
    define(c10::str(name, "(", arguments, ") -> (Tensor out, Tensor row_max, Tensor row_log_sum)"));
    define(c10::str(name, "_backward(", kSavedSchema, arguments,
                    ") -> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor row_delta, Tensor grad_mask)"));
  }
  define(c10::str("cache_append(", kAppendSchema, ") -> ()"));
  define(
      "rotate(Tensor q, Tensor rotary_cos, Tensor rotary_sin, SymInt position=0, Tensor? position_tensor=None, "
      "bool rotary_interleaved=False, bool advances=True) -> Tensor");
  define(
      "kv_append(Tensor k_new, Tensor v_new, Tensor(a!) k_cache, Tensor(b!) v_cache, SymInt pos0=0, "
      "Tensor? pos0_tensor=None) -> ()");
  define(
      "flash_decode(Tensor q, Tensor k_cache, Tensor v_cache, Tensor(a!) m, Tensor(b!) l, Tensor(c!) acc, "
      "SymInt n_splits, SymInt split_len, SymInt seq_len=0, Tensor? seq_len_tensor=None, float? scale=None) -> ()");
  define("flash_decode_reduce(Tensor m, Tensor l, Tensor acc, Tensor(a!) out) -> ()");
  define(
      "flash_prefill(Tensor q, Tensor k_cache, Tensor v_cache, Tensor(a!) out, SymInt pos0=0, "
      "Tensor? pos0_tensor=None, float? scale=None) -> ()");
}

// For eager calls that need neither a gradient nor the lse. The statistics and autograd are a third of their time.
TORCH_LIBRARY_FRAGMENT(fm_attn_internal, library) {
  using Output = After<checked_attention, attention_output>;
  library.def(c10::str("attention(", kAttentionSchema, ") -> Tensor").c_str());
  library.impl("attention", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
  for (const auto device : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::MPS}) {
    library.impl("attention", device, TORCH_FN(Output::call));
  }
}

TORCH_LIBRARY_IMPL(fm_attn, CPU, library) { implement(library); }
TORCH_LIBRARY_IMPL(fm_attn, CUDA, library) { implement(library); }
TORCH_LIBRARY_IMPL(fm_attn, MPS, library) { implement(library); }

}  // namespace fm
