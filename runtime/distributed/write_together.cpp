#include "runtime/distributed/write_together.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <iomanip>
#include <sstream>

#include "runtime/io/safetensors.h"
#include "runtime/kernels/tensor_types.h"

namespace koila {
namespace {

constexpr std::int64_t kPieceBytes = std::int64_t{1} << 22;
constexpr std::int64_t kDone = -1;

/// A tensor of the file: `rounds` times, a run of elements from each of some ranks in turn.
struct Item {
  TensorSource source;
  std::int64_t rounds = 1;
  std::vector<std::pair<int, std::int64_t>> runs;
};

std::vector<Item> list_items(Group& group, const NamedTensors& tensors,
                             const std::map<std::string, std::size_t>& axes) {
  std::ostringstream own;
  for (const auto& [name, tensor] : tensors) {
    own << std::quoted(name) << dtype_of(tensor.scalar_type()) << ' ' << tensor.dim();
    for (const std::int64_t size : tensor.sizes()) own << ' ' << size;
  }
  std::map<std::string, Item> items;
  const std::vector<std::string> lists = group.gather("list what to write", own.str());
  for (int rank = 0; rank < group.size(); ++rank) {
    std::istringstream list(lists[rank]);
    std::size_t dims = 0;
    for (std::string name, dtype; list >> std::quoted(name) >> dtype >> dims;) {
      std::vector<std::int64_t> shape(dims);
      for (std::int64_t& size : shape) list >> size;
      const auto [place, added] = items.try_emplace(name, Item{{name, parse_dtype(dtype), shape}});
      const auto joined = axes.find(name);
      if (!added && joined == axes.end()) continue;
      const std::size_t axis = joined == axes.end() ? 0 : joined->second;
      Item& item = place->second;
      if (!added) item.source.shape[axis] += shape[axis];
      item.rounds = c10::multiply_integers(c10::IntArrayRef(shape).slice(0, axis));
      item.runs.emplace_back(rank, c10::multiply_integers(c10::IntArrayRef(shape).slice(axis)));
    }
  }
  std::vector<Item> all;
  all.reserve(items.size());
  for (auto& [name, item] : items) all.push_back(std::move(item));
  return all;
}

/// Every rank runs this for an item, and rank 0 writes.
void pass_on(Group& group, const Item& item, const NamedTensors& tensors, AtomicFile* file) {
  const auto found = tensors.find(item.source.name);
  const at::Tensor flat = found == tensors.end() ? at::Tensor() : found->second.detach().flatten();
  const std::int64_t most = kPieceBytes / element_bytes(item.source.dtype);
  for (std::int64_t round = 0; round < item.rounds; ++round) {
    for (const auto& [owner, elements] : item.runs) {
      for (std::int64_t done = 0; done < elements; done += most) {
        const std::int64_t count = std::min(most, elements - done);
        std::vector<Message> messages;
        if (group.rank() == owner) {
          messages = {{flat.narrow(0, (round * elements) + done, count).cpu().contiguous(), owner}};
        } else if (file != nullptr) {
          messages = {{at::empty({count}, scalar_type_of(item.source.dtype)), owner}};
        }
        if (owner != 0) {
          group.meet("pass on a piece of a file");
          group.exchange(messages);
        }
        if (messages.empty()) continue;
        visit_memory(messages[0].tensor, [&](std::span<std::byte> part) {
          if (file != nullptr) file->write(part);
        });
      }
    }
  }
}

}  // namespace

void write_together(Group& group, AtomicFile* file, const TensorFile& contents,
                    const std::map<std::string, std::size_t>& axes) {
  const std::vector<Item> items = list_items(group, contents.tensors, axes);
  // Rank 0 knows the file's order, and calls for each item that it does not have by itself.
  const auto call_for = [&](std::int64_t item) { return group.meet("write a file", 0, item)[0]; };
  if (file == nullptr) {
    for (std::int64_t next = call_for(0); next != kDone; next = call_for(0)) {
      pass_on(group, items.at(next), contents.tensors, nullptr);
    }
    return;
  }
  std::vector<TensorSource> sources;
  sources.reserve(items.size());
  for (const Item& item : items) {
    sources.emplace_back(item.source).write = [&](AtomicFile& into) {
      if (item.runs.back().first != 0) call_for(&item - items.data());
      pass_on(group, item, contents.tensors, &into);
    };
  }
  write_safetensors(*file, sources, contents.metadata);
  call_for(kDone);
}

}  // namespace koila
