#pragma once

// Tensors in safetensors files, with no second copy of any.

#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>

#include "koila/types.h"
#include "runtime/execute/weights.h"
#include "runtime/io/atomic_file.h"
#include "runtime/plan/plan_file.h"

namespace koila {

struct TensorFile {
  NamedTensors tensors;
  std::map<std::string, std::string> metadata;
};

/// The tensors are read-only views of the mapped file, which stays mapped while any of them lives.
/// One that the file leaves misaligned is copied. Nothing is read for the checksum.
TensorFile map_tensors(const std::filesystem::path& path);

/// Copies, which are checked against the checksum.
NamedTensors load_tensors(const std::filesystem::path& path);

/// Weights from a safetensors file. Throws Error at once if that is damaged.
WeightSource weights_from(const std::filesystem::path& file);
/// The same for the weights that `file`, which was read from `plan`, was compiled with.
WeightSource weights_beside(const std::filesystem::path& plan, const PlanFile& file);

/// The bytes of a contiguous CPU tensor.
std::span<std::byte> memory_of(const at::Tensor& tensor);
/// The same a part at a time, leaving none of a mapped file in memory.
void visit_memory(const at::Tensor& tensor,
                  const std::function<void(std::span<std::byte>)>& visitor);

/// Of all the elements, wherever they lie. It holds a small piece at a time.
std::string checksum_of(const at::Tensor& tensor);

/// The caller commits the file.
void write_tensors(AtomicFile& file, const TensorFile& contents);

}  // namespace koila
