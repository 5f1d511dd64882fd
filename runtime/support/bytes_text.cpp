#include "runtime/support/bytes_text.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>

#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};

}  // namespace

std::string format_bytes(std::int64_t bytes) {
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; std::abs(value) >= 1023.5; ++unit) value /= 1024;
  const int figures = std::abs(value) >= 999.5 ? 4 : 3;  // "1000", never "1e+03"
  return concat(std::setprecision(figures), value, " ", kUnits.at(unit));
}

std::string budget_flag_for(std::int64_t bytes) {
  std::size_t unit = 1;
  std::int64_t scale = 1024;
  for (; bytes / scale / 1024 >= 100; scale *= 1024) ++unit;
  return concat((std::max<std::int64_t>(bytes, 1) - 1) / scale + 1, kUnits.at(unit));
}

}  // namespace koila
