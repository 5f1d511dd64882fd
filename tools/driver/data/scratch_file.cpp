#include "tools/driver/data/scratch_file.h"

#include <unistd.h>

#include "runtime/io/spill_file.h"
#include "runtime/support/bytes_text.h"
#include "runtime/support/system_error.h"

namespace koila {

std::int64_t ScratchFile::reserve(std::int64_t bytes) {
  if (folder_.empty()) folder_ = std::filesystem::temp_directory_path();
  const std::string verb = concat("unpack ", format_bytes(bytes), " into");
  if (!file_) {
    const int descriptor = open_nameless(folder_);
    if (descriptor < 0) fail_to(verb, folder_);
    file_ = std::make_shared<const InputFile>(folder_, descriptor);
  }
  if (const int error = reserve_space(file_->descriptor(), end_, bytes))
    fail_to(verb, folder_, error);
  return std::exchange(end_, end_ + bytes);
}

void ScratchFile::write(std::int64_t offset, std::span<const std::byte> bytes) const {
  if (::pwrite(file_->descriptor(), bytes.data(), bytes.size(), offset) != std::ssize(bytes))
    fail_to("write to", folder_);
}

}  // namespace koila
