#pragma once

#include <map>
#include <optional>
#include <string>

#include "compiler/ir/graph.h"

namespace koila {

constexpr std::string_view kForeignArchive =
    "this is a zip archive, but not one of PyTorch's models. Convert the model to ONNX";

/// The zip file that PyTorch saves to. Entries are views of the file, and nothing is inflated.
class Archive {
 public:
  /// Throws Error if it is cut short, damaged or not PyTorch's.
  explicit Archive(const Blob& file);

  /// By their names inside the one folder that holds them all. A compressed entry has no bytes.
  [[nodiscard]] const std::map<std::string, std::optional<Blob>>& entries() const {
    return entries_;
  }
  [[nodiscard]] bool has(const std::string& name) const { return entries_.contains(name); }
  /// Throws Error if it is missing or compressed.
  [[nodiscard]] Blob read(const std::string& name) const;

 private:
  std::map<std::string, std::optional<Blob>> entries_;
};

inline std::string_view text_of(const Blob& blob) {
  return {reinterpret_cast<const char*>(blob.bytes.data()), blob.bytes.size()};
}

}  // namespace koila
