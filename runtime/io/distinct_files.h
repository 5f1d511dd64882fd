#pragma once

// Keeps a command's outputs from its inputs, and from each other.

#include <filesystem>
#include <set>
#include <string_view>
#include <vector>

namespace koila {

/// The absolute path that a write goes to, with every link followed, even one that dangles.
std::filesystem::path resolved(const std::filesystem::path& path);

/// True for what is written to and never replaced: /dev/null, a pipe or a terminal.
bool is_stream(const std::filesystem::path& path);

/// Refuses an `output`, given as `option`, that is one of the command's other files by any name.
void check_distinct(std::string_view option, const std::filesystem::path& output,
                    const std::vector<std::filesystem::path>& others);

/// Lists the files that this thread opens as an InputFile while it lives. A command's inputs are
/// more than its arguments: a model names its external data, and a plan its weights and stages.
class OpenedFiles {
 public:
  OpenedFiles();
  OpenedFiles(const OpenedFiles&) = delete;
  OpenedFiles& operator=(const OpenedFiles&) = delete;
  ~OpenedFiles();

  static void note(const std::filesystem::path& path);
  /// Each once, in the order in which they were opened.
  [[nodiscard]] const std::vector<std::filesystem::path>& paths() const { return paths_; }

 private:
  OpenedFiles* outer_;
  std::vector<std::filesystem::path> paths_;
  std::set<std::filesystem::path> known_;
};

}  // namespace koila
