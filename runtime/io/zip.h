#pragma once

// The directory of a zip file, for data that is read in place. LibTorch's reader opens only its own
// archives, which NumPy's are not.

#include <cstdint>
#include <map>
#include <string>

#include "runtime/io/input_file.h"

namespace koila {

struct ZipMember {
  std::int64_t offset = 0;  // of its contents, from the start of the file
  std::int64_t stored_bytes = 0;
  std::int64_t bytes = 0;  // once it is inflated
  bool deflated = false;
  std::uint32_t crc = 0;
};

using ZipDirectory = std::map<std::string, ZipMember>;

/// Each member lies inside the file. Errors do not name the file.
ZipDirectory read_zip_directory(const InputFile& file);

}  // namespace koila
