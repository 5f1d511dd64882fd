#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/io/atomic_file.h"
#include "runtime/io/input_file.h"
#include "runtime/io/tensor_entry.h"

namespace koila {

/// Checks the whole header against the file's length when it opens, so no entry claims more bytes
/// than the file has. Errors name the file.
class SafetensorsReader {
 public:
  enum class Verify : std::uint8_t { now, later };
  /// Data may have unsigned types that no plan has.
  enum class Types : std::uint8_t { of_plans, with_unsigned };

  explicit SafetensorsReader(const std::filesystem::path& path, Verify when = Verify::now,
                             Types types = Types::of_plans);

  /// Reads all of a file that has a checksum, and throws Error if it has changed since.
  void verify() const;
  /// Empty unless Koila wrote the file. It is not among the metadata.
  [[nodiscard]] const std::string& checksum() const { return checksum_; }

  [[nodiscard]] const std::filesystem::path& path() const { return file_.path(); }
  /// Sorted by name.
  [[nodiscard]] const std::vector<TensorEntry>& entries() const { return entries_; }
  [[nodiscard]] const TensorEntry* find(std::string_view name) const;
  [[nodiscard]] const std::map<std::string, std::string>& metadata() const { return metadata_; }

  /// Reads straight into `into`, which has exactly entry.bytes, so there is no second copy.
  void read(const TensorEntry& entry, std::span<std::byte> into) const;

 private:
  void read_header(Types types);

  InputFile file_;
  std::vector<TensorEntry> entries_;
  std::map<std::string, std::string> metadata_;
  std::string checksum_;
};

struct TensorSource {
  std::string name;
  DType dtype = DType::f32;
  std::vector<std::int64_t> shape;
  std::function<void(AtomicFile&)> write;  // all its elements in order, in any number of pieces
};

/// Wider types go first, which aligns every tensor. Returns the checksum, which the header holds
/// too unless the file is a device. The caller commits the file.
std::string write_safetensors(AtomicFile& file, const std::vector<TensorSource>& tensors,
                              const std::map<std::string, std::string>& metadata = {});

}  // namespace koila
