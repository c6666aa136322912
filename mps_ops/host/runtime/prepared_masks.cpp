#include "host/runtime/prepared_masks.h"

#include <torch/library.h>

#include <mutex>
#include <unordered_map>

namespace fm {
namespace {

// A captured graph may read any of them, so none is ever dropped to make room.
constexpr size_t kMaxKeptLabels = 32;

struct KeptLabels {
  std::string key;
  Queue queue;
  at::Tensor labels;
};

struct PreparedMask {
  c10::Storage storage;  // holds its address
  std::mutex mutex;
  std::vector<KeptLabels> kept;
};

struct PreparedMasks {
  std::mutex mutex;
  std::unordered_map<const c10::StorageImpl*, std::shared_ptr<PreparedMask>> by_storage;
};

PreparedMasks& prepared_masks = *new PreparedMasks;  // never destroyed: other threads may still run at exit

// Freeing a tensor may take Python's lock, so none is freed under ours.
void set_prepared(const at::Tensor& mask, bool is_prepared) {
  std::shared_ptr<PreparedMask> other = is_prepared ? std::make_shared<PreparedMask>() : nullptr;
  if (other) other->storage = mask.storage();
  const std::lock_guard lock(prepared_masks.mutex);
  std::swap(prepared_masks.by_storage[mask.storage().unsafeGetStorageImpl()], other);
  if (!is_prepared) prepared_masks.by_storage.erase(mask.storage().unsafeGetStorageImpl());
}

std::shared_ptr<PreparedMask> find_prepared(const at::Tensor& mask) {
  const std::lock_guard lock(prepared_masks.mutex);
  const auto found = prepared_masks.by_storage.find(mask.storage().unsafeGetStorageImpl());
  return found == prepared_masks.by_storage.end() ? nullptr : found->second;
}

}  // namespace

at::Tensor kept_labels(const at::Tensor& mask, c10::function_ref<std::string()> key, c10::function_ref<Queue()> queue,
                       c10::function_ref<at::Tensor()> make) {
  const std::shared_ptr<PreparedMask> prepared = find_prepared(mask);
  if (!prepared) return {};
  KeptLabels wanted{c10::str(mask.storage_offset(), ":") + key(), queue()};
  const std::lock_guard lock(prepared->mutex);
  for (const KeptLabels& known : prepared->kept) {
    // Another queue may not have run them yet. A capture starts by waiting for all.
    if (known.key == wanted.key && (known.queue == wanted.queue || !wanted.queue)) return known.labels;
  }
  if (!wanted.queue || prepared->kept.size() == kMaxKeptLabels) return {};
  wanted.labels = make();
  return prepared->kept.emplace_back(std::move(wanted)).labels;
}

TORCH_LIBRARY_FRAGMENT(fm_attn_internal, library) {
  library.def("set_prepared(Tensor mask, bool is_prepared) -> ()", &set_prepared);
}

}  // namespace fm
