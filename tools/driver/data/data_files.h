#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "koila/runner.h"
#include "tools/driver/data/unpack.h"

namespace koila {

/// The arrays in the files that a user names. One that no input takes is never read.
class DataFiles {
 public:
  /// A run takes its one batch `whole`, so its files are mapped and their checksums left unread.
  enum class Use : std::uint8_t { rows, whole };

  /// A source is a safetensors, .npy, .npz or torch.save file, or a folder of them. "NAME=" before
  /// it names the arrays that are alone in their files.
  DataFiles(const std::vector<std::string>& sources, Use use);

  /// Without "NAME=", such an array is named after its file, or else after the input that its
  /// file's name gives without a final number, or that its folder's name gives.
  void name_arrays(const std::vector<InputInfo>& inputs);

  [[nodiscard]] std::set<std::string> names() const;
  /// The arrays of this name, in the order of their files. Each is in C order.
  [[nodiscard]] std::vector<Shard> shards(const std::string& name, ScratchFile& scratch) const;
  /// Of all the files' bytes.
  [[nodiscard]] std::string checksum() const;

 private:
  struct Array {
    std::vector<std::string> names;  // the first is its own, and the others it may take
    std::size_t file = 0;
    std::function<Shard(ScratchFile&)> open;
  };
  struct File {
    std::shared_ptr<const InputFile> input;
    std::shared_ptr<const MappedFile> mapped;
  };

  void add_file(const std::filesystem::path& path, const std::string& name, Use use);

  std::vector<File> files_;
  std::vector<Array> arrays_;
};

}  // namespace koila
