#include "runtime/execute/tensor_file.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "runtime/io/checksum.h"
#include "runtime/io/mapped_file.h"
#include "runtime/io/safetensors.h"
#include "runtime/kernels/tensor_types.h"
#include "runtime/memory/host_storage.h"

namespace koila {
namespace {

at::Tensor read_tensor(const SafetensorsReader& reader, const TensorEntry& entry) {
  at::Tensor tensor = at::empty(entry.shape, scalar_type_of(entry.dtype));
  reader.read(entry, memory_of(tensor));
  return tensor;
}

WeightSource weights_in(const std::shared_ptr<SafetensorsReader>& reader) {
  return [reader](const Buffer& buffer, const at::Tensor& into) {
    const TensorEntry* entry = reader->find(buffer.name);
    if (entry == nullptr || entry->dtype != buffer.dtype || into.sizes() != entry->shape) {
      fail(reader->path().string(), " is not this plan's weights file: it has no '", buffer.name,
           "' of type ", buffer.dtype, " ", buffer.shape);
    }
    TensorEntry next = *entry;
    visit_memory(into, [&](std::span<std::byte> part) {
      next.bytes = std::ssize(part);
      reader->read(next, part);
      next.offset += next.bytes;
    });
  };
}

void add_elements(Checksum& sum, const at::Tensor& tensor) {
  constexpr std::int64_t kPiece = std::int64_t{4} << 20;
  const auto bytes = static_cast<std::int64_t>(tensor.nbytes());
  if (tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_neg() && !tensor._is_zerotensor()) {
    visit_memory(tensor, [&](std::span<std::byte> part) { sum.add(part); });
  } else if (bytes <= kPiece) {
    add_elements(sum, at::empty(tensor.sizes(), tensor.scalar_type()).copy_(tensor));
  } else if (tensor.size(0) == 1) {
    add_elements(sum, tensor[0]);
  } else {
    const std::int64_t rows = std::max<std::int64_t>(kPiece / (bytes / tensor.size(0)), 1);
    for (const at::Tensor& part : tensor.split(rows)) add_elements(sum, part);
  }
}

}  // namespace

std::string checksum_of(const at::Tensor& tensor) {
  Checksum sum;
  add_elements(sum, tensor.detach());
  return sum.text();
}

std::span<std::byte> memory_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

void visit_memory(const at::Tensor& tensor,
                  const std::function<void(std::span<std::byte>)>& visitor) {
  const std::int64_t start = tensor.storage_offset() * tensor.element_size();
  HostBytes(tensor.storage())
      .visit(start, start + static_cast<std::int64_t>(tensor.nbytes()), visitor);
}

TensorFile map_tensors(const std::filesystem::path& path) {
  const SafetensorsReader reader(path, SafetensorsReader::Verify::later);
  const auto mapped = std::make_shared<MappedFile>(path);
  TensorFile file{.metadata = reader.metadata()};
  for (const TensorEntry& entry : reader.entries()) {
    const at::TensorOptions type(scalar_type_of(entry.dtype));
    at::Tensor& tensor = file.tensors[entry.name];
    if (entry.bytes == 0 || entry.offset % element_bytes(entry.dtype) != 0) {
      tensor = read_tensor(reader, entry);
    } else if (std::cmp_greater(entry.offset + entry.bytes, mapped->bytes().size())) {
      fail(path.string(), " changed while it was being read");
    } else {
      auto* data = const_cast<std::byte*>(mapped->bytes().data()) + entry.offset;
      tensor = at::empty({0}, type).set_(mapped_storage({data, data + entry.bytes}, mapped), 0,
                                         entry.shape);
    }
  }
  return file;
}

NamedTensors load_tensors(const std::filesystem::path& path) {
  const SafetensorsReader reader(path);
  NamedTensors tensors;
  for (const TensorEntry& entry : reader.entries())
    tensors[entry.name] = read_tensor(reader, entry);
  return tensors;
}

void write_tensors(AtomicFile& file, const TensorFile& contents) {
  std::vector<TensorSource> sources;
  for (const auto& [name, tensor] : contents.tensors) {
    const auto write = [&tensor](AtomicFile& into) {
      visit_memory(tensor.detach().cpu().contiguous(),
                   [&](std::span<std::byte> part) { into.write(part); });
    };
    sources.push_back({name, dtype_of(tensor.scalar_type()), tensor.sizes().vec(), write});
  }
  write_safetensors(file, sources, contents.metadata);
}

WeightSource weights_from(const std::filesystem::path& file) {
  return weights_in(std::make_shared<SafetensorsReader>(file));
}

WeightSource weights_beside(const std::filesystem::path& plan, const PlanFile& file) {
  const auto reader = std::make_shared<SafetensorsReader>(plan.parent_path() / file.weights);
  // koilac writes no metadata. A checkpoint, or a file with no checksum, is there by the user's
  // will.
  const bool compiled = !reader->checksum().empty() && reader->metadata().empty();
  if (compiled && !file.weights_checksum.empty() && reader->checksum() != file.weights_checksum) {
    fail(reader->path().string(), " holds the weights of another plan than ", plan.string(),
         ". Compile the model again");
  }
  return weights_in(reader);
}

}  // namespace koila
