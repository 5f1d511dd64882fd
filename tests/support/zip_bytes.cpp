#include "tests/support/zip_bytes.h"

#include <caffe2/serialize/inline_container.h>

namespace koila {

std::string zip_bytes(const std::map<std::string, std::string>& entries) {
  std::string file;
  caffe2::serialize::PyTorchStreamWriter writer(
      [&](const void* data, std::size_t size) {
        file.append(static_cast<const char*>(data), size);
        return size;
      },
      /*compute_crc32=*/true);
  for (const auto& [name, data] : entries) writer.writeRecord(name, data.data(), data.size());
  writer.writeEndOfFile();
  return file;
}

}  // namespace koila
