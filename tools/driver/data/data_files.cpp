#include "tools/driver/data/data_files.h"

#include <sys/resource.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "runtime/io/checksum.h"
#include "runtime/io/npy.h"
#include "runtime/io/safetensors.h"
#include "runtime/io/torch_save.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

namespace fs = std::filesystem;

using OpenFile = std::shared_ptr<const InputFile>;
/// By name, which is empty for an array that is all that its file holds.
using Contents = std::map<std::string, std::function<Shard(ScratchFile&)>>;

/// In the order of their names, where "9" comes before "10".
std::vector<fs::path> data_files_in(const fs::path& folder) {
  static const std::set<fs::path> kEndings{".npy", ".npz", ".pt", ".pth", ".safetensors"};
  std::vector<fs::path> paths;
  std::set<fs::path> folders{fs::canonical(folder)};
  for (fs::recursive_directory_iterator entry(folder,
                                              fs::directory_options::follow_directory_symlink);
       entry != fs::end(entry); ++entry) {
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (entry->is_directory()) {
      if (!folders.insert(fs::canonical(*entry)).second)
        fail("the data has the folder ", entry->path().string(), " more than once");
    } else if (kEndings.contains(entry->path().extension())) {
      paths.push_back(*entry);
    }
  }
  if (paths.empty()) fail(folder.string(), " has no .npy, .npz, .pt, .pth or .safetensors file");
  std::ranges::sort(paths, [](const fs::path& a, const fs::path& b) {
    return ::strverscmp(a.c_str(), b.c_str()) < 0;
  });
  return paths;
}

/// The last number in a file's name but for a total, as in "2-of-8", and without leading zeros.
/// Empty if there is none.
std::string shard_number_of(const fs::path& path) {
  constexpr const char* kDigits = "0123456789";
  std::string stem = path.stem().string();
  const std::size_t of = stem.rfind("-of-");
  if (of != std::string::npos && stem.find_first_of(kDigits) < of) stem.resize(of);
  const std::size_t last = stem.find_last_of(kDigits);
  if (last == std::string::npos) return "";
  const std::size_t first = stem.find_last_not_of(kDigits, last) + 1;
  const std::size_t start = std::min(stem.find_first_not_of('0', first), last);
  return stem.substr(start, last + 1 - start);
}

Contents zip_contents(const OpenFile& file) try {
  const ZipDirectory directory = read_zip_directory(*file);
  Contents contents;
  if (is_torch_save(directory)) {
    for (const auto& [name, array] : read_torch_save(*file, directory)) {
      contents[name] = [file, array](ScratchFile&) {
        if (!array) fail("it is not a plain, dense tensor of real numbers");
        return Shard{file, *array};
      };
    }
    return contents;
  }
  for (const auto& [name, member] : directory) {
    if (!name.ends_with(".npy")) continue;
    contents[name.substr(0, name.size() - 4)] = [file, member](ScratchFile& scratch) {
      return unpack_member(file, member, scratch);
    };
  }
  if (contents.empty()) fail("it is a zip file, but not from numpy.savez or torch.save");
  return contents;
} catch (const Error& error) {
  fail("cannot read ", file->path().string(), ": ", error.what());
}

Contents contents_of(const OpenFile& file, DataFiles::Use use) {
  const std::string start = file->text(0, std::min<std::int64_t>(file->size(), 9));
  if (start.starts_with("PK\3\4")) return zip_contents(file);
  if (start.starts_with(kNpyMagic) || file->path().extension() == ".npy") {
    const auto open = [file](ScratchFile&) {
      return Shard{file, read_npy_header(*file, 0, file->size())};
    };
    return {{"", open}};
  }
  if (start.starts_with('\x80') && !start.ends_with('{')) {
    fail(file->path().string(), " is a bare pickle, which is never read. Save it with torch.save, ",
         "in the format of PyTorch 1.6 and later");
  }
  using Reader = SafetensorsReader;
  const Reader reader(file->path(),
                      use == DataFiles::Use::rows ? Reader::Verify::now : Reader::Verify::later,
                      Reader::Types::with_unsigned);
  Contents contents;
  for (const TensorEntry& entry : reader.entries()) {
    NumberType type = number_type(entry.dtype);
    if (entry.is_unsigned) type.kind = NumberType::Kind::unsigned_integer;
    contents[entry.name] = [file, array = contiguous_array(type, entry.shape, entry.offset)](
                               ScratchFile&) { return Shard{file, array}; };
  }
  return contents;
}

std::vector<std::string> names_for(const fs::path& path) {
  const std::string stem = path.stem();
  const std::string digits = stem.substr(0, stem.find_last_not_of("0123456789") + 1);
  return {stem, digits, digits.substr(0, digits.find_last_not_of("_-.") + 1),
          fs::absolute(path).lexically_normal().parent_path().filename()};
}

/// Every shard stays open, so that none can be replaced during a run.
void allow_many_files() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

DataFiles::DataFiles(const std::vector<std::string>& sources, Use use) {
  allow_many_files();
  for (const std::string& source : sources) {
    std::error_code ignored;
    const std::size_t equals = source.find('=');
    const bool named = equals != std::string::npos && !fs::exists(source, ignored);
    const fs::path path = named ? source.substr(equals + 1) : source;
    for (const fs::path& file :
         fs::is_directory(path, ignored) ? data_files_in(path) : std::vector{path})
      add_file(file, named ? source.substr(0, equals) : "", use);
  }
}

void DataFiles::add_file(const fs::path& path, const std::string& name, Use use) {
  const auto file = std::make_shared<const InputFile>(path);
  const Contents contents = contents_of(file, use);
  if (!name.empty() && contents.size() > 1)
    fail(path.string(), " has several arrays, so ", name, "= cannot name it");
  for (const auto& [own, open] : contents) {
    const std::string& given = name.empty() ? own : name;
    arrays_.push_back({given.empty() ? names_for(path) : std::vector{given}, files_.size(), open});
  }
  files_.push_back({file, use == Use::whole ? std::make_shared<MappedFile>(*file) : nullptr});
}

void DataFiles::name_arrays(const std::vector<InputInfo>& inputs) {
  for (Array& array : arrays_) {
    const auto found = std::ranges::find_first_of(array.names, inputs, {}, {}, &InputInfo::name);
    if (found != array.names.end()) std::iter_swap(array.names.begin(), found);
  }

  // Shards are paired by their order, so a missing one would give samples the labels of others.
  std::vector<fs::path> first;
  for (const InputInfo& input : inputs) {
    std::vector<fs::path> paths;
    for (const Array& array : arrays_) {
      if (array.names.front() == input.name) paths.push_back(files_[array.file].input->path());
    }
    if (paths.size() < 2) continue;
    if (first.empty()) first = paths;
    if (paths.size() != first.size()) continue;
    std::set<fs::path> stems;
    for (const fs::path& path : paths) stems.insert(path.stem());
    const auto may_pair = [&](const fs::path& a, const fs::path& b) {
      const std::string of_a = shard_number_of(a);
      const std::string of_b = shard_number_of(b);
      if (of_a.empty() || of_b.empty()) return a.stem() == b.stem() || !stems.contains(a.stem());
      return of_a == of_b;
    };
    const auto [one, other] = std::ranges::mismatch(first, paths, may_pair);
    if (one != first.end()) {
      fail(one->string(), " would be paired with ", other->string(),
           ". A shard may be missing; if not, give both the same name or number");
    }
  }
}

std::set<std::string> DataFiles::names() const {
  std::set<std::string> names;
  for (const Array& array : arrays_) names.insert(array.names.front());
  return names;
}

std::vector<Shard> DataFiles::shards(const std::string& name, ScratchFile& scratch) const {
  std::vector<Shard> shards;
  std::set<fs::path> taken;
  for (const Array& array : arrays_) {
    if (array.names.front() != name) continue;
    const File& file = files_[array.file];
    const fs::path& path = file.input->path();
    if (!taken.insert(fs::weakly_canonical(path)).second)
      fail("the data has ", path.string(), " more than once");
    try {
      shards.push_back(in_c_order(array.open(scratch), scratch));
    } catch (const Error& error) {
      fail("cannot read '", name, "' from ", path.string(), ": ", error.what());
    }
    shards.back().source = path;
    if (shards.back().file == file.input) shards.back().mapped = file.mapped;
  }
  return shards;
}

std::string DataFiles::checksum() const {
  Checksum sum;
  for (const File& file : files_) sum.add_field(checksum_of(*file.input, 0, file.input->size()));
  return sum.text();
}

}  // namespace koila
