#include "runtime/io/safetensors.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "runtime/io/checksum.h"
#include "runtime/io/json_depth.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

using Json = nlohmann::json;

constexpr std::int64_t kLengthBytes = 8;
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
constexpr int kMaxNesting = 8;                          // a header needs 3
constexpr const char* kMetadataKey = "__metadata__";
constexpr const char* kChecksumKey = "koila.checksum";

// In the order of DType.
constexpr std::array<std::string_view, 10> kTypeNames{"F32", "F64", "F16", "BF16", "I64",
                                                      "I32", "I16", "I8",  "U8",   "BOOL"};

std::vector<std::int64_t> sizes_in(const Json& fields, const char* key, const std::string& name) {
  const auto list = fields.find(key);
  if (list == fields.end() || !list->is_array()) fail("'", name, "' has no list '", key, "'");
  std::vector<std::int64_t> sizes;
  for (const Json& item : *list) {
    if (!item.is_number_unsigned() || !std::in_range<std::int64_t>(item.get<std::uint64_t>())) {
      fail("the ", key, " of '", name, "' must be whole numbers from 0 to 2^63 - 1");
    }
    sizes.push_back(item.get<std::int64_t>());
  }
  return sizes;
}

TensorEntry parse_entry(const std::string& name, const Json& fields, std::int64_t data_start,
                        std::int64_t data_bytes, SafetensorsReader::Types types) {
  const auto field = fields.find("dtype");
  if (field == fields.end() || !field->is_string()) fail("'", name, "' has no 'dtype'");
  const auto& text = field->get_ref<const std::string&>();
  const bool is_unsigned = types == SafetensorsReader::Types::with_unsigned &&
                           (text == "U16" || text == "U32" || text == "U64");
  const auto* found = std::ranges::find(kTypeNames, is_unsigned ? "I" + text.substr(1) : text);
  if (found == kTypeNames.end()) fail("'", name, "' has the unsupported type ", text);
  TensorEntry entry{name, static_cast<DType>(found - kTypeNames.begin()),
                    sizes_in(fields, "shape", name)};
  entry.is_unsigned = is_unsigned;
  entry.bytes = checked_bytes(name, entry.dtype, entry.shape);
  const auto range = sizes_in(fields, "data_offsets", name);
  if (range.size() != 2 || range[1] - range[0] != entry.bytes) {
    fail("the data_offsets of '", name, "' do not span the ", entry.bytes, " bytes of its shape");
  }
  if (range[1] > data_bytes) {
    fail("it is cut short: '", name, "' ends at byte ", range[1], " of data that has ", data_bytes);
  }
  entry.offset = data_start + range[0];
  return entry;
}

std::map<std::string, std::string> parse_metadata(const Json& fields) {
  if (fields.is_null()) return {};
  if (!fields.is_object() ||
      !std::all_of(fields.begin(), fields.end(), std::mem_fn(&Json::is_string))) {
    fail("its metadata is not a map of strings");
  }
  return fields.get<std::map<std::string, std::string>>();
}

/// With no overlap, all the tensors together are no larger than the file. A gap also shows a name
/// that was given twice.
void check_tiling(std::vector<TensorEntry> entries, std::int64_t start, std::int64_t end) {
  std::ranges::sort(entries, {}, [](const TensorEntry& e) { return std::pair(e.offset, e.bytes); });
  for (const TensorEntry& entry : entries) {
    if (entry.offset < start) fail("'", entry.name, "' overlaps another tensor");
    if (entry.offset > start) fail("there is a gap before '", entry.name, "'");
    start += entry.bytes;
  }
  if (start != end) fail("its last ", end - start, " bytes belong to no tensor");
}

std::string summary_of(DType dtype, const std::vector<std::int64_t>& shape,
                       const std::string& checksum) {
  std::string text(kTypeNames.at(static_cast<std::size_t>(dtype)));
  for (const std::int64_t size : shape) text += concat(" ", size);
  return text + " " + checksum;
}

/// Of what the file means, and not of its layout, so another library may save it again.
std::string checksum_of(const std::map<std::string, std::string>& metadata,
                        const std::map<std::string, std::string>& summaries) {
  Checksum sum;
  for (const auto* pairs : {&metadata, &summaries}) {
    for (const auto& [name, text] : *pairs) {
      sum.add_field(name);
      sum.add_field(text);
    }
  }
  return sum.text();
}

}  // namespace

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path, Verify when, Types types)
    : file_(path) {
  try {
    read_header(types);
  } catch (const Error& error) {
    fail("cannot read ", path.string(), " as a safetensors file: ", error.what());
  }
  if (auto key = metadata_.extract(kChecksumKey)) checksum_ = std::move(key.mapped());
  if (when == Verify::now) verify();
}

void SafetensorsReader::verify() const {
  if (checksum_.empty()) return;
  std::vector<const TensorEntry*> order;  // a disk is fastest from front to back
  order.reserve(entries_.size());
  for (const TensorEntry& entry : entries_) order.push_back(&entry);
  std::ranges::sort(order, {}, &TensorEntry::offset);
  std::map<std::string, std::string> summaries;
  for (const TensorEntry* entry : order) {
    summaries[entry->name] =
        summary_of(entry->dtype, entry->shape, checksum_of(file_, entry->offset, entry->bytes));
  }
  if (checksum_of(metadata_, summaries) == checksum_) return;
  fail(path().string(), " is damaged: it does not match its checksum. Restore it from a copy, or ",
       "make it again. If you changed it on purpose, remove '", kChecksumKey,
       "' from its metadata");
}

void SafetensorsReader::read_header(Types types) {
  if (file_.size() == 0) fail("it is empty");
  if (file_.size() < kLengthBytes) fail("it is cut short, at ", file_.size(), " bytes");
  std::uint64_t length = 0;
  file_.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > kMaxHeaderBytes) {
    fail("it is in another format, or its header is over the limit of ", kMaxHeaderBytes, " bytes");
  }
  const std::int64_t data_start = kLengthBytes + static_cast<std::int64_t>(length);
  if (data_start > file_.size()) fail("it is cut short, inside its header of ", length, " bytes");

  const std::string text = file_.text(kLengthBytes, data_start - kLengthBytes);
  if (nests_deeper_than(kMaxNesting, text))
    fail("its header nests deeper than ", kMaxNesting, " levels");
  const Json header = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) fail("its header is not a JSON object");
  for (const auto& [name, fields] : header.get_ref<const Json::object_t&>()) {
    if (name == kMetadataKey) {
      metadata_ = parse_metadata(fields);
    } else {
      entries_.push_back(parse_entry(name, fields, data_start, file_.size() - data_start, types));
    }
  }
  check_tiling(entries_, data_start, file_.size());
}

const TensorEntry* SafetensorsReader::find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(entries_, name, std::less(), &TensorEntry::name);
  return found != entries_.end() && found->name == name ? &*found : nullptr;
}

void SafetensorsReader::read(const TensorEntry& entry, std::span<std::byte> into) const {
  if (std::cmp_not_equal(into.size(), entry.bytes)) {
    fail("'", entry.name, "' in ", path().string(), " has ", entry.bytes, " bytes, not ",
         into.size());
  }
  file_.read(entry.offset, into);
}

std::string write_safetensors(AtomicFile& file, const std::vector<TensorSource>& tensors,
                              const std::map<std::string, std::string>& metadata) {
  std::vector<const TensorSource*> order;
  order.reserve(tensors.size());
  for (const TensorSource& tensor : tensors) order.push_back(&tensor);
  std::ranges::stable_sort(order, std::greater(),
                           [](const auto* t) { return element_bytes(t->dtype); });

  Json header = Json::object();
  if (!metadata.empty()) header[kMetadataKey] = metadata;
  // The header comes first, so it gets a blank for the checksum.
  const bool can_go_back = !file.folder().empty();
  const std::string blank(Checksum::kDigits, '?');
  if (can_go_back) header[kMetadataKey][kChecksumKey] = blank;
  std::vector<std::int64_t> ends{0};
  for (const TensorSource* tensor : order) {
    if (tensor->name == kMetadataKey || header.contains(tensor->name)) {
      fail("cannot write ", file.path().string(), ": the name '", tensor->name, "' is taken");
    }
    const std::int64_t start = ends.back();
    ends.push_back(start + checked_bytes(tensor->name, tensor->dtype, tensor->shape));
    header[tensor->name] = {{"dtype", kTypeNames.at(static_cast<std::size_t>(tensor->dtype))},
                            {"shape", tensor->shape},
                            {"data_offsets", {start, ends.back()}}};
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const Json::type_error&) {
    fail("cannot write ", file.path().string(), ": a name in it is not valid UTF-8");
  }
  text.append((kLengthBytes - text.size() % kLengthBytes) % kLengthBytes, ' ');
  const std::uint64_t length = text.size();
  file.write(std::as_bytes(std::span(&length, 1)));
  file.write(text);

  const std::int64_t data_start = file.size();
  std::map<std::string, std::string> summaries;
  for (std::size_t i = 0; i < order.size(); ++i) {
    summaries[order[i]->name] = summary_of(order[i]->dtype, order[i]->shape,
                                           file.checksum_of_writes([&] { order[i]->write(file); }));
    if (file.size() != data_start + ends[i + 1]) {
      fail("cannot write ", file.path().string(), ": '", order[i]->name, "' gave ",
           file.size() - data_start - ends[i], " bytes, and its shape has ", ends[i + 1] - ends[i]);
    }
  }
  std::string checksum = checksum_of(metadata, summaries);
  if (can_go_back) {
    const std::string key = concat('"', kChecksumKey, R"(":")");
    const auto place = static_cast<std::int64_t>(text.find(key + blank) + key.size());
    file.overwrite(data_start - std::ssize(text) + place, checksum);
  }
  return checksum;
}

}  // namespace koila
