#include "runtime/support/budget.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <optional>

#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

// The rest is for the program's own code and data, and for other processes.
constexpr double kAutoPercent = 90;
// Up to here a double holds every whole number, and sums of sizes are far from overflow.
constexpr double kMaxBytes = 0x1p53;

struct Amount {
  double value = 0;  // bytes, or a percentage
  bool percent = false;
};

std::string_view trim(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  return text;
}

std::optional<double> bytes_in_unit(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const std::size_t prefix = std::string_view("kmgt").find(unit.front());
  if (prefix == std::string_view::npos) return std::nullopt;
  unit.remove_prefix(1);
  if (unit == "b") return std::pow(1000, prefix + 1);
  if (unit.empty() || unit == "i" || unit == "ib") return std::pow(1024, prefix + 1);
  return std::nullopt;
}

Amount parse_amount(std::string_view text) {
  std::string lower(trim(text));
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  if (lower == "auto") return {kAutoPercent, true};

  double number = 0;
  const char* end = lower.data() + lower.size();
  const auto [rest, error] = std::from_chars(lower.data(), end, number, std::chars_format::fixed);
  const std::string_view unit = trim({rest, end});
  const std::optional<double> scale = bytes_in_unit(unit);
  if (error != std::errc() || !std::isfinite(number) || (!scale && unit != "%")) {
    fail("--budget '", text,
         "' is not a size. Write auto, a number of bytes, or one like 512MiB, 1.5GB, 2g or 80%.");
  }
  if (!scale) {
    if (number <= 0 || number > 100)
      fail("--budget '", text, "' must be above 0% and at most 100%");
    return {number, true};
  }
  const double bytes = number * *scale;
  if (bytes < 1 || bytes > kMaxBytes) fail("--budget '", text, "' must be from 1 byte to 8 PiB");
  return {bytes, false};
}

}  // namespace

Budget resolve_budget(std::string_view text, const std::function<FreeMemory()>& free_memory) {
  const Amount amount = parse_amount(text);
  if (!amount.percent) return {std::llround(amount.value), "as given", false};
  const FreeMemory free = free_memory();
  return {static_cast<std::int64_t>(static_cast<double>(free.bytes) * amount.value / 100),
          concat(amount.value, "% of ", format_bytes(free.bytes), " available (", free.source, ")"),
          true};
}

std::string budget_problem(const std::string& text) {
  try {
    parse_amount(text);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace koila
