#include "tools/driver/recording/spilled_tensors.h"

#include <ATen/ops/empty.h>
#include <sys/mman.h>

#include "runtime/execute/execution.h"
#include "runtime/memory/file_allocations.h"
#include "runtime/memory/host_storage.h"
#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"

namespace koila {

at::Tensor file_tensor(const std::string& folder, std::int64_t bytes) {
  return at::empty({0}, at::kByte).set_(file_storage(folder, bytes), 0, {bytes});
}

at::Tensor blank_tensor(std::int64_t bytes) {
  const auto size = static_cast<std::size_t>(bytes);
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) fail("there is no address space for ", format_bytes(bytes));
  const std::shared_ptr<void> owner(data, [size](void* start) { munmap(start, size); });
  return at::empty({0}, at::kByte)
      .set_(mapped_storage({static_cast<std::byte*>(data), size}, owner), 0, {bytes});
}

bool is_mapped(const at::Tensor& tensor) {
  if (!tensor.has_storage() || !tensor.is_cpu()) return false;
  const c10::DataPtr& data = tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  return data && (HostBytes(tensor.storage()).is_mapped() || lies_in_file(data.get()));
}

void evict(const at::Tensor& tensor) { HostBytes(tensor.storage()).evict(); }

at::Tensor narrowed_gradient(const at::Tensor& sums, at::ScalarType type) {
  at::Tensor gradient = narrowed(sums, type);
  evict(gradient);
  return gradient;
}

FileScope::FileScope(const std::string& folder, const std::vector<std::int64_t>& reserved)
    : files_(std::make_shared<FileAllocations>(folder, reserved)) {}

}  // namespace koila
