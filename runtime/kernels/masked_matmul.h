#pragma once

// Matrix products that leave out the rows of a mask, whatever those hold.

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "runtime/kernels/backend.h"

namespace koila {

/// The rows that take part, as runs.
struct LiveRows {
  struct Span {
    std::int64_t first = 0;
    std::int64_t count = 0;
  };

  LiveRows() = default;
  /// The mask is on the host.
  explicit LiveRows(std::span<const std::uint8_t> mask);

  std::int64_t size = 0;
  std::int64_t count = 0;
  std::vector<Span> runs;
};

/// out = [out +] a b [+ bias], for matrices. The mask runs along the rows of `a` and of the
/// product, whose other rows are zeros. If `summed`, it runs along the sum, as the rows of `b` do.
struct MaskedProduct {
  Array out;
  Array a;
  Array b;
  std::optional<Array> bias;
  Array mask;
  bool summed = false;
  bool accumulate = false;
  bool on_gpu = false;
};

enum class MaskedForm : std::uint8_t {
  runs,      // a product for each
  gathered,  // the live rows are copied side by side first
  whole,     // one product of all the rows, of which the others are then cleared
};

/// The form that is estimated to be fastest.
MaskedForm masked_form(const MaskedProduct& product, const LiveRows& live);

/// Gives the device these numbers, as i64[count, 1], until the product is done.
using Upload = std::function<Array(std::vector<std::int64_t>&)>;

void masked_matmul(const Backend& backend, const MaskedProduct& product, const LiveRows& live,
                   const Upload& upload);

}  // namespace koila
