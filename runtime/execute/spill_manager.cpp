#include "runtime/execute/spill_manager.h"

#include <algorithm>
#include <utility>

#include "runtime/plan/machine.h"

namespace koila {
namespace {

constexpr int kInward = 0;
constexpr int kOutward = 1;

}  // namespace

c10::Storage spilled_storage(const std::string& folder, std::int64_t bytes, Pool& pool) {
  if (!folder.empty()) return file_storage(folder, bytes);
  return {c10::Storage::use_byte_size_t(), static_cast<std::size_t>(bytes),
          pool.allocate_host(bytes)};
}

SpillManager::Range SpillManager::Part::range() const {
  return {transfer.host.data() + transfer.strided.start,
          transfer.host.data() + transfer.strided.end};
}

void SpillManager::allocate(BufferId id) {
  const Buffer& buffer = frame_->buffer(id);
  if (!is_spilled(buffer, streaming_)) {
    frame_->allocate(id);
    return;
  }
  const std::int64_t bytes = frame_->bytes(id);
  const auto waste = [&](const c10::Storage& storage) {
    const auto size = static_cast<std::int64_t>(storage.nbytes());
    return size < bytes ? INT64_MAX : size - bytes;
  };
  const auto best = std::ranges::min_element(idle_, {}, waste);
  if (buffer.role == Role::temporary && best != idle_.end() && waste(*best) <= bytes) {
    frame_->spill(id, std::move(*best));
    idle_.erase(best);
  } else {
    if (copy_streams_ && !copy_streams_->overlap()) idle_.clear();
    const std::string& folder = buffer.role == Role::output ? folders_->outputs : folders_->spill;
    frame_->spill(id, spilled_storage(folder, bytes, *pool_));
  }
  written_[id] = {};
}

void SpillManager::release(BufferId id) {
  if (frame_->is_spilled(id)) idle_.push_back(frame_->storage(id));
  frame_->release(id);
}

std::int64_t SpillManager::find_parts(std::span<const Access> accesses) {
  parts_.clear();
  std::int64_t bytes = 0;
  for (const Access& access : accesses) {
    const BufferId id = access.view->buffer;
    if (!frame_->is_spilled(id)) continue;
    // Making the tensor checks the view against its buffer.
    const at::Tensor host = frame_->tensor(*access.view);
    StridedBytes strided =
        strided_bytes_of(*access.view, frame_->buffer(id).dtype, frame_->bindings());
    const std::int64_t shift = (host.storage_offset() * host.element_size()) - strided.start;
    strided.start += shift;
    strided.end += shift;
    const std::int64_t place = bytes;
    bytes += charged_bytes(strided.bytes, pool_->device().is_cuda());
    parts_.push_back(
        {access, {Direction::fetch, HostBytes(host.storage()), std::move(strided)}, place});
  }
  return bytes;
}

c10::Storage& SpillManager::block_for(std::int64_t bytes, int depth) {
  c10::Storage& block = blocks_.at(depth).at(stream_index_);
  if (block && std::cmp_greater_equal(block.nbytes(), bytes)) return block;
  // A pool hands memory on in the order of the kernels.
  if (block) copy_streams_->order(stream_index_, CopyStreams::kKernels);
  block = {};
  block = c10::Storage(c10::Storage::use_byte_size_t(), bytes, &pool_->allocator());
  copy_streams_->order(CopyStreams::kKernels, stream_index_);
  return block;
}

void SpillManager::fetch(std::span<const Access> accesses, int depth) {
  const std::int64_t bytes = find_parts(accesses);
  if (parts_.empty()) return;
  if (!copy_streams_) copy_streams_ = pool_->open_copy_streams();
  static_assert(kCopyStreams == 2);
  const int other = std::exchange(stream_index_, 1 - stream_index_);
  if (std::ranges::any_of(parts_, [&](const Part& part) {
        return departing_.contains(part.access.view->buffer);
      })) {
    await_departures();
    copy_streams_->order(CopyStreams::kKernels, stream_index_);
  }
  const c10::Storage& block = block_for(bytes, depth);

  // Of all earlier write-backs, only the last call's may still be behind this stream.
  if (std::ranges::any_of(parts_, [&](const Part& part) {
        return std::ranges::any_of(written_back_,
                                   [&](Range one) { return one.meets(part.range()); });
      })) {
    copy_streams_->order(other, stream_index_);
  }
  for (Part& part : parts_) {
    const View& view = *part.access.view;
    if (cleared_.contains(view.buffer)) {
      part.is_zero = part.access.writes && part.transfer.strided.run == frame_->bytes(view.buffer);
      if (!part.is_zero) write_zeros(view.buffer);
    }
    const auto written = written_.find(view.buffer);
    if (!part.is_zero && (written == written_.end() || written->second.meets(part.range()))) {
      copy_streams_->copy(stream_index_, part.transfer,
                          static_cast<std::byte*>(block.mutable_data()) + part.place);
    }
    frame_->stage(view, block, part.place, part.transfer.strided.staged_strides);
  }
  copy_streams_->order(stream_index_, CopyStreams::kKernels);
  copy_streams_->order(stream_index_, other);
  for (const Part& part : parts_) {
    if (!part.is_zero) continue;
    frame_->tensor(*part.access.view).zero_();
    cleared_.erase(part.access.view->buffer);
  }
}

void SpillManager::write_back(int depth) {
  if (parts_.empty()) return;
  frame_->unstage();
  copy_streams_->order(CopyStreams::kKernels, stream_index_);
  written_back_.clear();
  auto* block = static_cast<std::byte*>(blocks_.at(depth).at(stream_index_).mutable_data());
  for (Part& part : parts_) {
    if (!part.access.writes) continue;
    part.transfer.direction = Direction::write_back;
    copy_streams_->copy(stream_index_, part.transfer, block + part.place);
    const Range range = written_back_.emplace_back(part.range());
    if (const auto found = written_.find(part.access.view->buffer); found != written_.end()) {
      Range& all = found->second;
      all = all.start == nullptr
                ? range
                : Range{std::min(all.start, range.start), std::max(all.end, range.end)};
    }
  }
  parts_.clear();
  if (depth == 0 || !copy_streams_->overlap()) leave(depth);
}

void SpillManager::leave(int depth) {
  for (int stream_index = 0; stream_index < kCopyStreams; ++stream_index) {
    c10::Storage& block = blocks_.at(depth).at(stream_index);
    if (block) copy_streams_->order(stream_index, CopyStreams::kKernels);
    block = {};
  }
}

void SpillManager::clear(BufferId id) {
  cleared_.insert(id);
  written_.erase(id);
}

void SpillManager::write_zeros(BufferId id) {
  // A new file reads as zeros.
  if (!HostBytes(frame_->storage(id)).is_mapped()) frame_->tensor(id).zero_();
  cleared_.erase(id);
}

void SpillManager::copy_whole(const Visitor& visitor, Direction direction) {
  const std::int64_t start = visitor.host.storage_offset() * visitor.host.element_size();
  const auto bytes = static_cast<std::int64_t>(visitor.host.nbytes());
  const int stream_index = direction == Direction::fetch ? kInward : kOutward;
  whole_streams_->order(CopyStreams::kKernels, stream_index);
  whole_streams_->copy(stream_index,
                       {direction,
                        HostBytes(visitor.host.storage()),
                        {.start = start, .end = start + bytes, .run = bytes, .bytes = bytes}},
                       static_cast<std::byte*>(visitor.staged.data_ptr()));
}

SpillManager::Visitor SpillManager::start_visit(BufferId id) {
  if (departing_.contains(id)) await_departures();
  Visitor visitor{frame_->tensor(id)};
  frame_->allocate(id);
  visitor.staged = frame_->tensor(id);
  frame_->alias(id, visitor.host, true);
  if (cleared_.erase(id) > 0) {
    visitor.staged.zero_();
  } else {
    copy_whole(visitor, Direction::fetch);
  }
  return visitor;
}

void SpillManager::bring_in(std::span<const SharedBuffer> buffers,
                            std::span<const SharedBuffer> next, SweepStaging how) {
  if (!whole_streams_) whole_streams_ = pool_->open_copy_streams();
  for (const SharedBuffer& buffer : buffers) {
    if (!visitors_.contains(buffer.id)) visitors_[buffer.id] = start_visit(buffer.id);
  }
  whole_streams_->order(kInward, CopyStreams::kKernels);
  for (const auto [id, is_written] : next) {
    if (!is_weight(frame_->buffer(id).role)) continue;
    HostBytes(frame_->storage(id)).read_ahead();
    if (how == SweepStaging::overlapped) early_[id] = start_visit(id);
  }
  for (const auto& [id, visitor] : visitors_) frame_->alias(id, visitor.staged);
}

void SpillManager::send_out(std::span<const SharedBuffer> buffers, SweepStaging how) {
  await_departures();
  for (const auto [id, is_written] : buffers) {
    const Visitor& visitor = visitors_.at(id);
    frame_->alias(id, visitor.host, true);
    if (!is_written) continue;
    copy_whole(departing_[id] = visitor, Direction::write_back);
    written_.erase(id);
    // A temporary's memory may be another's by then.
    if (frame_->buffer(id).role != Role::gradient) await_departures();
  }
  visitors_ = std::exchange(early_, {});
  if (how != SweepStaging::overlapped) await_departures();
}

void SpillManager::await_departures() {
  if (departing_.empty()) return;
  whole_streams_->order(kOutward, CopyStreams::kKernels);
  departing_.clear();
}

void SpillManager::finish(BufferId id) {
  await_departures();
  if (cleared_.contains(id)) write_zeros(id);
}

void SpillManager::finish() {
  await_departures();
  while (!cleared_.empty()) write_zeros(*cleared_.begin());
}

}  // namespace koila
