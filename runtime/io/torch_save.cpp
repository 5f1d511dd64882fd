#include "runtime/io/torch_save.h"

#include "runtime/io/pickle.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr std::int64_t kMaxPickleBytes = std::int64_t{64} << 20;
// A pickle can repeat a long text or tuple at no cost in bytes.
constexpr std::size_t kMaxKeyBytes = 4096;

/// Older types are named by the class of their storage, and newer ones by themselves.
std::optional<NumberType> saved_type(std::string_view name) {
  using enum NumberType::Kind;
  static const std::map<std::string_view, NumberType> kSavedTypes{
      {"HalfStorage", {floating, 2}},    {"FloatStorage", {floating, 4}},
      {"DoubleStorage", {floating, 8}},  {"BFloat16Storage", {bfloat, 2}},
      {"CharStorage", {integer, 1}},     {"ShortStorage", {integer, 2}},
      {"IntStorage", {integer, 4}},      {"LongStorage", {integer, 8}},
      {"BoolStorage", {boolean, 1}},     {"ByteStorage", {unsigned_integer, 1}},
      {"uint16", {unsigned_integer, 2}}, {"uint32", {unsigned_integer, 4}},
      {"uint64", {unsigned_integer, 8}}};
  const auto found = kSavedTypes.find(name);
  return found == kSavedTypes.end() ? std::nullopt : std::optional(found->second);
}

/// All members lie in one folder, of any name.
std::string folder_in(const ZipDirectory& directory) {
  const std::string first = directory.empty() ? "" : directory.begin()->first;
  return first.substr(0, first.find('/') + 1);
}

/// Empty unless it is a call of one of the functions that rebuild tensors.
std::string_view rebuilder_of(const Pickled& object) {
  const bool is_call =
      object.kind == Pickled::Kind::call && object[0].kind == Pickled::Kind::global;
  return is_call && object[0][0].text == "torch._utils" ? object[0][1].text : "";
}

std::int64_t saved_size(const Pickled& object) {
  if (object.kind != Pickled::Kind::integer || object.integer < 0) fail("a tensor is damaged");
  return object.integer;
}

std::vector<std::int64_t> saved_sizes(const Pickled& tuple) {
  if (tuple.items.size() > kMaxFileRank) fail("a tensor has over ", kMaxFileRank, " dimensions");
  std::vector<std::int64_t> sizes(tuple.items.size());
  for (std::size_t d = 0; d < sizes.size(); ++d) sizes[d] = saved_size(tuple[d]);
  return sizes;
}

class SavedTensors {
 public:
  SavedTensors(const InputFile& file, const ZipDirectory& directory)
      : directory_(directory), folder_(folder_in(directory)) {
    big_endian_ = directory.contains(folder_ + "byteorder") &&
                  file.text(member("byteorder").offset, 3) == "big";
  }

  [[nodiscard]] const ZipMember& member(std::string_view name) const {
    const auto found = directory_.find(concat(folder_, name));
    if (found == directory_.end()) fail("it lacks ", name);
    if (found->second.deflated) fail("it is compressed. Use the file as PyTorch saved it");
    return found->second;
  }

  [[nodiscard]] std::optional<StoredArray> array_of(const Pickled& value) const {
    const Pickled& call =
        rebuilder_of(value).starts_with("_rebuild_parameter") ? value[1][0] : value;
    const bool names_type = rebuilder_of(call) == "_rebuild_tensor_v3";
    if (!names_type && rebuilder_of(call) != "_rebuild_tensor_v2") return std::nullopt;
    // (storage, offset, shape, strides, requires_grad, hooks[, type][, flags of a negated view])
    const Pickled& arguments = call[1];
    const Pickled& storage = arguments[0][0];  // ("storage", class, key, device, size)
    std::optional<NumberType> type = saved_type((names_type ? arguments[6] : storage[1])[1].text);
    if (!type || arguments.items.size() > (names_type ? 7 : 6)) return std::nullopt;
    type->big_endian = big_endian_ && type->bytes > 1;

    const ZipMember& data = member(concat("data/", storage[2].text.substr(0, kMaxKeyBytes)));
    StoredArray array{*type, saved_sizes(arguments[2]), saved_sizes(arguments[3]), data.offset};
    if (array.strides.size() != array.shape.size()) fail("a tensor is damaged");
    if (array.bytes() == 0) return array;
    const std::int64_t first = saved_size(arguments[1]);
    __int128_t last = first;
    for (std::size_t d = 0; d < array.shape.size(); ++d) {
      if (array.shape[d] == 1) array.strides[d] = 0;
      last += __int128_t{array.shape[d] - 1} * array.strides[d];
    }
    if (last >= data.bytes / type->bytes) fail("a tensor is larger than its storage");
    array.offset += first * type->bytes;
    return array;
  }

 private:
  const ZipDirectory& directory_;
  std::string folder_;
  bool big_endian_ = false;
};

}  // namespace

bool is_torch_save(const ZipDirectory& directory) {
  return directory.contains(folder_in(directory) + "data.pkl");
}

std::map<std::string, std::optional<StoredArray>> read_torch_save(const InputFile& file,
                                                                  const ZipDirectory& directory) {
  const SavedTensors saved(file, directory);
  const ZipMember& pickle = saved.member("data.pkl");
  if (pickle.bytes > kMaxPickleBytes)
    fail("what it holds beside tensors is over the limit of ", kMaxPickleBytes, " bytes");
  const std::string bytes = file.text(pickle.offset, pickle.bytes);
  std::deque<Pickled> objects;
  const Pickled& root = parse_pickle(bytes, objects);
  if (!rebuilder_of(root).empty()) return {{"", saved.array_of(root)}};
  std::map<std::string, std::optional<StoredArray>> arrays;
  for (std::size_t i = 0; i + 1 < root.entries.size(); i += 2) {
    const std::string_view key = root.entries[i]->text;
    if (!key.empty() && key.size() <= kMaxKeyBytes)
      arrays[std::string(key)] = saved.array_of(*root.entries[i + 1]);
  }
  if (arrays.empty())
    fail(
        "it holds no named tensor. Save a dictionary, as in torch.save({'x': x, 'target': y}, "
        "FILE)");
  return arrays;
}

}  // namespace koila
