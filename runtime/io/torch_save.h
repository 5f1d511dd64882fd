#pragma once

#include <map>
#include <optional>
#include <string>

#include "runtime/io/stored_array.h"
#include "runtime/io/zip.h"

namespace koila {

/// True if torch.save wrote it.
bool is_torch_save(const ZipDirectory& directory);

/// The values of the dictionary that it holds, or its one tensor under the name "". A value that
/// is not a plain tensor of real numbers has no array. No code runs. Errors do not name the file.
std::map<std::string, std::optional<StoredArray>> read_torch_save(const InputFile& file,
                                                                  const ZipDirectory& directory);

}  // namespace koila
