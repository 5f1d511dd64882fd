#pragma once

#include "runtime/io/input_file.h"
#include "runtime/io/tensor_entry.h"

namespace koila {

/// Where the array of a NumPy .npy file lies, checked against the file's length. Its name is the
/// file's stem. Only little-endian arrays of plain numbers in C order are taken.
TensorEntry read_npy_header(const InputFile& file);

}  // namespace koila
