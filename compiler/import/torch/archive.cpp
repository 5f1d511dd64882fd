#include "compiler/import/torch/archive.h"

#include <caffe2/serialize/inline_container.h>

#include "runtime/support/fail.h"

namespace koila {
namespace {

/// LibTorch 2.11's MemoryReadAdapter reads past the end where a damaged file says so.
struct BoundedReader final : caffe2::serialize::ReadAdapterInterface {
  explicit BoundedReader(std::string_view bytes) : bytes(bytes) {}
  [[nodiscard]] std::size_t size() const override { return bytes.size(); }
  std::size_t read(std::uint64_t offset, void* to, std::size_t length,
                   const char* /*what*/) const override {
    return offset > size() ? 0 : bytes.copy(static_cast<char*>(to), length, offset);
  }

  std::string_view bytes;
};

[[noreturn]] void damaged() {
  fail("it starts like a PyTorch file, but is cut short or damaged. Download or save it again");
}

}  // namespace

Archive::Archive(const Blob& file) try {
  const std::string_view bytes = text_of(file);
  caffe2::serialize::PyTorchStreamReader reader(std::make_shared<BoundedReader>(bytes));
  for (const std::string& name : reader.getAllRecords()) {
    std::optional<Blob>& entry = entries_[name];
    // The reader does not tell whether an entry is compressed. Bytes 8 and 9 of its header do.
    const std::size_t header = reader.getRecordHeaderOffset(name);
    if (header > bytes.size() || bytes.size() - header < 30) damaged();
    if (bytes[header + 8] != 0 || bytes[header + 9] != 0) continue;
    const std::size_t offset = reader.getRecordOffset(name);
    const std::size_t size = reader.getRecordSize(name);
    if (offset > bytes.size() || size > bytes.size() - offset) damaged();
    entry = Blob{file.bytes.subspan(offset, size), file.owner};
  }
} catch (const c10::Error& error) {
  if (error.msg().find("PytorchStreamReader failed") != std::string::npos) damaged();
  fail(kForeignArchive);
}

Blob Archive::read(const std::string& name) const {
  if (!has(name)) fail("the archive lacks ", name);
  if (!entries_.at(name))
    fail("the archive's ", name, " is compressed: use the file as PyTorch saved it");
  return *entries_.at(name);
}

}  // namespace koila
