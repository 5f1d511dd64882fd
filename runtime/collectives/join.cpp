#include "runtime/collectives/join.h"

#include <charconv>
#include <cstdlib>

#include "runtime/plan/ranks.h"
#include "runtime/support/fail.h"
#include "runtime/support/printable.h"

namespace koila {
namespace {

std::string variable(const char* name) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): read only
  return text == nullptr ? "" : text;
}

std::string required(const char* name) {
  std::string text = variable(name);
  if (text.empty()) fail("WORLD_SIZE is set and ", name, " is not. Start the ranks with torchrun");
  return text;
}

int number(const char* name, int least, int most, std::optional<int> otherwise = std::nullopt) {
  if (otherwise && variable(name).empty()) return *otherwise;
  const std::string text = required(name);
  int value = 0;
  const auto [end, problem] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (problem != std::errc() || end != text.data() + text.size() || value < least || value > most) {
    fail(name, " is '", printable(text), "', and must be a number from ", least, " to ", most);
  }
  return value;
}

}  // namespace

std::optional<Group::LocalRank> launchers_local_rank() {
  if (variable("LOCAL_WORLD_SIZE").empty() || variable("LOCAL_RANK").empty()) return std::nullopt;
  const int size = number("LOCAL_WORLD_SIZE", 1, kMaxRanks);
  return Group::LocalRank{number("LOCAL_RANK", 0, size - 1), size};
}

Rendezvous read_rendezvous(std::chrono::seconds timeout, const std::filesystem::path& file) {
  Rendezvous found{.size = number("WORLD_SIZE", 1, kMaxRanks, 1), .timeout = timeout, .file = file};
  if (found.size == 1) return found;
  found.rank = number("RANK", 0, found.size - 1);
  found.local_rank.size = number("LOCAL_WORLD_SIZE", 1, found.size, found.size);
  found.local_rank.rank =
      number("LOCAL_RANK", 0, found.local_rank.size - 1, found.rank % found.local_rank.size);
  found.restartable = !variable("TORCHELASTIC_RESTART_COUNT").empty();
  if (!file.empty()) return found;
  found.host = required("MASTER_ADDR");
  found.port = number("MASTER_PORT", 1, UINT16_MAX);
  found.serves = found.rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
  return found;
}

#ifndef KOILA_C10D
std::unique_ptr<Transport> connect(const Rendezvous& rendezvous) {
  fail("WORLD_SIZE is ", rendezvous.size, ", and this Koila was built without KOILA_DISTRIBUTED");
}
#endif

std::shared_ptr<Group> join_group(std::chrono::seconds timeout, const std::filesystem::path& file) {
  const Rendezvous rendezvous = read_rendezvous(timeout, file);
  if (rendezvous.size == 1) return std::make_shared<Group>();
  return std::make_shared<Group>(connect(rendezvous), rendezvous.local_rank);
}

}  // namespace koila
