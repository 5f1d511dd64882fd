#pragma once

// The Python package's weights, gradients and optimiser's state, where they lie in files.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace koila {

class FileAllocations;

/// Bytes on a nameless file. Throws Error if the disk has no room.
at::Tensor file_tensor(const std::string& folder, std::int64_t bytes);
/// Zeros that take neither memory nor disk, and pass for such a file.
at::Tensor blank_tensor(std::int64_t bytes);
/// True if it lies in such a file.
bool is_mapped(const at::Tensor& tensor);
/// Takes the file's pages out of the process.
void evict(const at::Tensor& tensor);
/// A gradient's sums in the weight's type, on the same memory.
at::Tensor narrowed_gradient(const at::Tensor& sums, at::ScalarType type);

/// See FileAllocations.
class FileScope {
 public:
  FileScope(const std::string& folder, const std::vector<std::int64_t>& reserved);

 private:
  std::shared_ptr<FileAllocations> files_;
};

}  // namespace koila
