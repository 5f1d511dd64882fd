#include "runtime/io/mapped_file.h"

#include <sys/mman.h>

#include <utility>

#include "runtime/support/system_error.h"

namespace koila {

MappedFile::MappedFile(const InputFile& file) {
  if (file.size() == 0) return;  // mmap refuses a length of zero
  void* address = ::mmap(nullptr, file.size(), PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (address == MAP_FAILED) fail_to("map", file.path());
  data_ = static_cast<std::byte*>(address);
  size_ = file.size();
}

MappedFile::MappedFile(MappedFile&& other) noexcept { *this = std::move(other); }

MappedFile& MappedFile::operator=(MappedFile&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  return *this;
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) ::munmap(data_, size_);
}

}  // namespace koila
