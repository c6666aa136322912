// Gives every aten op that has a CPU kernel an mps kernel, which runs the CPU one on the same bytes. No other
// namespace gets one: an op of the extension without its own mps kernel fails here as it would on a Mac.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "device/generator.h"
#include "device/storage.h"
#include "frameworks/gpu.h"

namespace simulator {
namespace {

constexpr c10::DispatchKeySet kMpsKeys(c10::DispatchKey::MPS);
constexpr c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU);

c10::ScalarType supported(c10::ScalarType type) {
  TORCH_CHECK_TYPE(type != c10::kDouble && type != c10::kComplexDouble,
                   "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
                   "Please use float32 instead.");
  return type;
}

void lay_out_like(const at::Tensor& tensor, const at::Tensor& model) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
}

at::Tensor twin_on(c10::Storage storage, c10::DispatchKeySet keys, const at::Tensor& model) {
  at::Tensor twin = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  lay_out_like(twin, model);
  twin._set_conj(model.is_conj());
  twin._set_neg(model.is_neg());
  return twin;
}

// One call's pairs of mps objects and their CPU twins. Nothing is copied in either direction.
class Twins {
 public:
  at::Tensor to_host(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_mps()) {
      return tensor;
    }
    for (const auto& [mps, host] : tensors_) {
      if (mps.is_same(tensor)) {
        return host;
      }
    }
    return tensors_.emplace_back(tensor, twin_on(to_host(tensor.storage()), kCpuKeys, tensor)).second;
  }

  c10::Storage to_host(const c10::Storage& storage) {
    TORCH_CHECK(storage.device_type() == c10::kMPS, "Expected an mps storage, but got one on ", storage.device());
    for (const auto& [mps, host] : storages_) {
      if (mps.is_alias_of(storage)) {
        return host;
      }
    }
    return storages_.emplace_back(storage, host_storage(storage)).second;
  }

  at::Tensor to_mps(const at::Tensor& tensor) {
    if (!tensor.defined()) {
      return tensor;
    }
    for (const auto& [mps, host] : tensors_) {
      if (host.is_same(tensor)) {
        return mps;
      }
    }
    supported(tensor.scalar_type());
    return twin_on(to_mps(tensor.storage()), kMpsKeys, tensor);
  }

  // Repeats on the mps side what the kernel did to its arguments through resize_ and set_.
  void copy_layouts_back() {
    for (const auto& [mps, host] : storages_) {
      if (mps.nbytes() != host.nbytes()) {
        adopt_host_storage(mps, host);
      }
    }
    for (const auto& [mps, host] : tensors_) {
      if (c10::Storage storage = to_mps(host.storage()); !storage.is_alias_of(mps.storage())) {
        mps.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
      }
      if (mps.sizes() != host.sizes() || mps.strides() != host.strides() ||
          mps.storage_offset() != host.storage_offset()) {
        lay_out_like(mps, host);
      }
    }
  }

 private:
  c10::Storage to_mps(const c10::Storage& storage) {
    for (const auto& [mps, host] : storages_) {
      if (host.is_alias_of(storage)) {
        return mps;
      }
    }
    const c10::Storage fresh(c10::Storage::use_byte_size_t(), 0, mps_allocator(), /*resizable=*/true);
    adopt_host_storage(fresh, storage);
    return storages_.emplace_back(fresh, storage).first;
  }

  std::vector<std::pair<at::Tensor, at::Tensor>> tensors_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
};

template <typename Convert>
c10::IValue map_tensors(const c10::IValue& value, Convert convert) {
  if (value.isTensor()) {
    return convert(value.toTensor());
  }
  if (!value.isTensorList() && !value.isOptionalTensorList()) {
    return value;
  }
  c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) {
    list.set(i, map_tensors(list.get(i), convert));
  }
  return list;
}

// A Mac takes CPU tensors among mps ones only as scalars and as indices.
void check_on_mps(const c10::OperatorHandle& op, const c10::Argument& parameter, const at::Tensor& tensor) {
  const bool is_index = parameter.type()->isSubtypeOf(*c10::ListType::ofOptionalTensors());
  TORCH_CHECK(!tensor.defined() || tensor.is_mps() || tensor.dim() == 0 || is_index,
              "Expected all tensors to be on the same device, but argument '", parameter.name(), "' of ",
              op.schema().name(), " is on ", tensor.device(), " and another is on mps:0");
}

c10::IValue host_argument(const c10::OperatorHandle& op, const c10::Argument& parameter, const c10::IValue& value,
                          Twins& twins) {
  if (parameter.name() == "generator") {
    const auto generator = value.toOptional<at::Generator>();
    return at::get_generator_or_default<MpsGenerator>(generator, MpsGenerator::default_generator())->host();
  }
  if (value.isDevice()) {
    return c10::Device(c10::kCPU);
  }
  if (value.isStorage()) {
    return twins.to_host(value.toStorage());
  }
  return map_tensors(value, [&](const at::Tensor& tensor) {
    check_on_mps(op, parameter, tensor);
    return twins.to_host(tensor);
  });
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  synchronize();
  Twins twins;
  const std::vector<c10::Argument>& parameters = op.schema().arguments();
  const size_t first = stack->size() - parameters.size();
  for (size_t i = 0; i < parameters.size(); ++i) {
    (*stack)[first + i] = host_argument(op, parameters[i], (*stack)[first + i], twins);
  }
  op.redispatchBoxed(kCpuKeys, stack);
  twins.copy_layouts_back();
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const at::Tensor& tensor) { return twins.to_mps(tensor); });
  }
}

// The CPU kernel of a view touches no data, so it serves as it is and pending work can stay pending.
void make_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) { op.redispatchBoxed(kCpuKeys, stack); }

bool is_view(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns().front().alias_info();
  return alias && !alias->isWrite();
}

bool needs_mps_kernel(const c10::OperatorHandle& op) {
  static const c10::OperatorName registered_from_python("aten::linalg_lu_solve", "out");
  return op.operator_name().getNamespace() == "aten" && op.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::MPS) && op.operator_name() != registered_from_python;
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> type, std::optional<c10::Layout>,
                 std::optional<c10::Device>, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, mps_allocator(), kMpsKeys, supported(c10::dtype_or_default(type)), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> type,
                         std::optional<c10::Layout>, std::optional<c10::Device>, std::optional<bool>) {
  const c10::ScalarType element = supported(c10::dtype_or_default(type));
  return at::detail::empty_strided_generic(sizes, strides, mps_allocator(), kMpsKeys, element);
}

at::Tensor& copy(at::Tensor& target, const at::Tensor& source, bool /*non_blocking*/) {
  supported(target.scalar_type());  // a Mac converts on the GPU, even when the target is on the CPU
  synchronize();
  Twins twins;
  twins.to_host(target).copy_(twins.to_host(source));
  return target;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, MPS, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);

  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (op && needs_mps_kernel(*op)) {
      library.impl(c10::toString(name).c_str(), is_view(op->schema())
                                                    ? torch::CppFunction::makeFromBoxedFunction<make_view>()
                                                    : torch::CppFunction::makeFromBoxedFunction<run_on_host>());
    }
  }
}

}  // namespace simulator
