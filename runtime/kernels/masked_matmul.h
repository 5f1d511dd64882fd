#pragma once

// Matrix products that leave out the rows of a mask, whatever those hold.

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "runtime/kernels/backend.h"

namespace koila {

/// The rows that take part, as runs.
class LiveRows {
 public:
  struct Span {
    std::int64_t first = 0;
    std::int64_t count = 0;
  };

  LiveRows() = default;
  /// The mask is on the host.
  explicit LiveRows(std::span<const std::uint8_t> mask);

  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] const std::vector<Span>& runs() const { return runs_; }
  /// True if gathering them costs less than a product for each run.
  [[nodiscard]] bool is_scattered() const;
  [[nodiscard]] std::vector<std::int64_t> positions() const;

 private:
  std::int64_t size_ = 0;
  std::int64_t count_ = 0;
  std::vector<Span> runs_;
};

/// out = [out +] a b [+ bias], for matrices. The mask runs along the rows of `a` and of the
/// product, whose other rows are zeros. With `summed` it runs along the sum, as the rows of `b` do.
/// If the rows are scattered, `positions` must be theirs, as i64[count, 1] on the device.
void masked_matmul(const Backend& backend, const Array& out, const Array& a, const Array& b,
                   const std::optional<Array>& bias, const LiveRows& live,
                   const std::optional<Array>& positions, bool summed, bool accumulate);

}  // namespace koila
