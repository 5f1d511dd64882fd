#include "tools/driver/data/unpack.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <caffe2/serialize/crc_alt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <ranges>
#include <vector>

#include "runtime/execute/tensor_file.h"
#include "runtime/io/npy.h"
#include "runtime/support/fail.h"

// LibTorch holds miniz for its own archives. It exports the functions, and ships no header of them.
extern "C" {
void* tinfl_decompressor_alloc();
void tinfl_decompressor_free(void* state);
int tinfl_decompress(void* state, const std::byte* input, std::size_t* input_bytes,
                     std::byte* window, std::byte* output, std::size_t* output_bytes,
                     std::uint32_t flags);
}

namespace koila {
namespace {

constexpr std::int64_t kUnpackedBytes = std::int64_t{1} << 20;  // miniz wants a power of two
constexpr std::int64_t kTileBytes = std::int64_t{8} << 20;
constexpr std::int64_t kPageBytes = 4096;

using PieceVisitor = std::function<void(std::span<const std::byte>)>;

void read_in_pieces(const InputFile& file, const ZipMember& member, const PieceVisitor& visit) {
  std::vector<std::byte> buffer(std::min(member.stored_bytes, kUnpackedBytes));
  for (std::int64_t done = 0; done < member.stored_bytes; done += kUnpackedBytes) {
    const auto piece =
        std::span(buffer).first(std::min(member.stored_bytes - done, kUnpackedBytes));
    file.read(member.offset + done, piece);
    visit(piece);
  }
}

/// Stops where the stream ends or is damaged.
void inflate_in_pieces(const InputFile& file, const ZipMember& member, const PieceVisitor& visit) {
  constexpr std::uint32_t kHasMoreInput = 2;
  constexpr int kNeedsInput = 1;
  constexpr int kHasMoreOutput = 2;
  const std::unique_ptr<void, void (*)(void*)> state(tinfl_decompressor_alloc(),
                                                     tinfl_decompressor_free);
  if (!state) throw std::bad_alloc();
  std::vector<std::byte> window(kUnpackedBytes);
  std::size_t at = 0;
  int status = kNeedsInput;
  read_in_pieces(file, member, [&](std::span<const std::byte> input) {
    while (status == kHasMoreOutput || (status == kNeedsInput && !input.empty())) {
      std::size_t taken = input.size();
      std::size_t made = window.size() - at;
      status = tinfl_decompress(state.get(), input.data(), &taken, window.data(), &window[at],
                                &made, kHasMoreInput);
      visit(std::span(window).subspan(at, made));
      input = input.subspan(taken);
      at = (at + made) % window.size();
    }
  });
}

/// Copies an array to C order a tile at a time, so that both files are used in long runs.
struct Transposition {
  const Shard& from;
  const StoredArray& to;
  const ScratchFile& scratch;

  /// The part of this shape that starts at these offsets of the two files.
  void copy(std::vector<std::int64_t> shape, std::int64_t source, std::int64_t target) const {
    const std::int64_t element = to.type.bytes;
    if (c10::multiply_integers(shape) * element <= kTileBytes) {
      // Only the bits are moved, so any type of the right size will do.
      constexpr std::array kBySize{at::kByte, at::kShort, at::kInt, at::kLong, at::kComplexDouble};
      const at::Tensor tile =
          at::empty(shape, kBySize.at(std::countr_zero(static_cast<std::uint64_t>(element))));
      gather(tile, source);
      scatter(tile, target);
      return;
    }
    const std::size_t d = widest(shape, [&](std::size_t each) {
      return std::clamp<std::int64_t>(from.array.strides[each], 1, to.strides[each]) * shape[each];
    });
    const std::int64_t size = shape[d];
    const std::int64_t half = shape[d] = size / 2;
    copy(shape, source, target);
    shape[d] = size - half;
    copy(shape, source + (half * from.array.strides[d] * element),
         target + (half * to.strides[d] * element));
  }

  /// One read takes the gaps too, unless they are most of it.
  void gather(const at::Tensor& part, std::int64_t source) const {
    const std::vector<std::int64_t>& strides = from.array.strides;
    std::int64_t extent = 1;
    for (std::int64_t d = 0; d < part.dim(); ++d) extent += (part.size(d) - 1) * strides[d];
    if (extent <= std::max(2 * part.numel(), kPageBytes / to.type.bytes)) {
      const at::Tensor run = at::empty({extent}, part.scalar_type());
      from.file->read(source, memory_of(run));
      part.copy_(run.as_strided(part.sizes(), strides));
      return;
    }
    const auto d = static_cast<std::int64_t>(
        widest(part.sizes(), [&](std::size_t each) { return strides[each]; }));
    const std::int64_t half = part.size(d) / 2;
    gather(part.slice(d, 0, half), source);
    gather(part.slice(d, half), source + (half * strides[d] * to.type.bytes));
  }

  void scatter(const at::Tensor& tile, std::int64_t target) const {
    const std::size_t d = to.shape.size() - tile.dim();
    if (tile.numel() == tile.size(0) * to.strides[d]) {
      scratch.write(target, memory_of(tile));
      return;
    }
    for (std::int64_t i = 0; i < tile.size(0); ++i)
      scatter(tile[i], target + (i * to.strides[d] * to.type.bytes));
  }

  /// Of the dimensions that can be halved, the one with the greatest measure.
  template <class Measure>
  static std::size_t widest(at::IntArrayRef shape, const Measure& measure) {
    return std::ranges::max(std::views::iota(std::size_t{0}, shape.size()), {},
                            [&](std::size_t d) { return shape[d] > 1 ? measure(d) : -1; });
  }
};

}  // namespace

Shard unpack_member(const std::shared_ptr<const InputFile>& file, const ZipMember& member,
                    ScratchFile& scratch) {
  constexpr std::int64_t kMostDeflated = 1032;  // the format's own limit
  constexpr const char* kDamaged = "it is damaged. Download or save it again";
  if (member.bytes / kMostDeflated > member.stored_bytes) fail(kDamaged);
  const std::int64_t start = member.deflated ? scratch.reserve(member.bytes) : member.offset;
  std::int64_t done = 0;
  std::uint32_t crc = 0;
  const auto take = [&](std::span<const std::byte> piece) {
    if (std::ssize(piece) > member.bytes - done) fail(kDamaged);
    if (member.deflated) scratch.write(start + done, piece);
    crc = crc32_fast(piece.data(), piece.size(), crc);
    done += std::ssize(piece);
  };
  (member.deflated ? inflate_in_pieces : read_in_pieces)(*file, member, take);
  if (done != member.bytes || crc != member.crc) fail(kDamaged);
  const auto& holder = member.deflated ? scratch.file() : file;
  return {holder, read_npy_header(*holder, start, member.bytes)};
}

Shard in_c_order(Shard shard, ScratchFile& scratch) {
  const StoredArray& array = shard.array;
  if (array.is_contiguous()) return shard;
  const StoredArray packed =
      contiguous_array(array.type, array.shape, scratch.reserve(array.bytes()));
  Transposition{shard, packed, scratch}.copy(array.shape, array.offset, packed.offset);
  return {scratch.file(), packed};
}

}  // namespace koila
