#include "compiler/import/onnx/records.h"

#include <algorithm>
#include <charconv>
#include <memory>

namespace koila {
namespace {

/// Takes the text up to `mark`, and drops both. With no mark, it takes all.
std::string_view take_until(std::string_view& text, std::string_view mark) {
  const std::string_view part = text.substr(0, text.find(mark));
  text.remove_prefix(std::min(text.size(), part.size() + mark.size()));
  return part;
}

template <class Number>
std::optional<Number> read_number(std::string_view text) {
  Number value{};
  const char* last = std::to_address(text.end());
  const auto [end, error] = std::from_chars(std::to_address(text.begin()), last, value);
  return error == std::errc() && end == last ? std::optional(value) : std::nullopt;
}

/// The items of a tuple whose opening bracket has been read.
std::vector<std::string> read_items(std::string_view text) {
  std::vector<std::string> items(1);
  std::int64_t depth = 0;
  for (const char c : text) {
    depth += c == '(' || c == '[' ? 1 : c == ')' || c == ']' ? -1 : 0;
    if (depth < 0) break;
    if (depth == 0 && c == ',') {
      items.emplace_back();
    } else if (c != ' ') {
      items.back() += c;
    }
  }
  if (items.back().empty()) items.pop_back();
  return items;
}

}  // namespace

std::optional<double> FxCall::number(std::size_t i) const {
  return read_number<double>(argument(i));
}

std::optional<FxCall> read_fx_call(std::string_view text) {
  if (!text.starts_with('%')) return {};
  FxCall call{std::string(take_until(text, " : ").substr(1))};
  take_until(text, "[target=");
  std::string_view op = take_until(text, "](args = (");
  if (constexpr std::string_view kAten = "torch.ops.aten."; op.starts_with(kAten))
    op.remove_prefix(kAten.size());
  call.op = take_until(op, ".default");
  call.arguments = read_items(text);
  for (take_until(text, "%"); !text.empty(); take_until(text, "%"))
    call.references.emplace_back(text.substr(0, text.find_first_of(",)]} ")));
  return call;
}

FxSignature read_fx_signature(std::string_view text) {
  FxSignature signature;
  while (!text.empty()) {
    std::string_view line = take_until(text, "\n");
    const std::string name(take_until(line, ": "));
    const std::string kind(take_until(line, " target='"));
    const std::string target(take_until(line, "'"));
    if (kind == "PARAMETER" || kind == "BUFFER" || kind == "CONSTANT_TENSOR")
      signature.weights[name] = {target, kind};
    if (kind == "BUFFER_MUTATION") signature.updates[target] = name;
    if (kind == "USER_OUTPUT") signature.outputs.push_back(name);
  }
  return signature;
}

std::vector<SizeRange> read_size_ranges(std::string_view text) {
  std::vector<SizeRange> ranges;
  for (take_until(text, "{"); text.find(": VR[") != std::string_view::npos; take_until(text, " ")) {
    SizeRange& range = ranges.emplace_back();
    range.symbol = take_until(text, ": VR[");
    range.least = read_number<std::int64_t>(take_until(text, ", "));
    range.most = read_number<std::int64_t>(take_until(text, "]"));
  }
  return ranges;
}

std::vector<std::string> read_quoted(std::string_view text) {
  std::vector<std::string> items;
  for (take_until(text, "'"); !text.empty(); take_until(text, "'"))
    items.emplace_back(take_until(text, "'"));
  return items;
}

}  // namespace koila
