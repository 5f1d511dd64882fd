#pragma once

#include <cstdint>
#include <string_view>

#include "runtime/io/input_file.h"
#include "runtime/io/stored_array.h"

namespace koila {

constexpr std::string_view kNpyMagic = "\x93NUMPY";

/// The array of NumPy's .npy file, which takes these bytes of `file`. It must be of plain real
/// numbers. Errors do not name the file.
StoredArray read_npy_header(const InputFile& file, std::int64_t offset, std::int64_t bytes);

}  // namespace koila
