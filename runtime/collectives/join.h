#pragma once

// From the environment that torchrun sets to a group.

#include <chrono>
#include <filesystem>
#include <memory>
#include <string>

#include "runtime/collectives/group.h"

namespace koila {

/// Where this process stands, and how it finds the others.
struct Rendezvous {
  int rank = 0;
  int size = 1;
  Group::LocalRank local_rank;
  std::chrono::milliseconds timeout{};
  std::filesystem::path file;  // if it is not empty, in the place of what follows
  std::string host;
  std::uint16_t port = 0;
  bool serves = false;       // no launcher has opened the store
  bool restartable = false;  // the launcher may have started these ranks on this store before
};

/// From LOCAL_RANK and LOCAL_WORLD_SIZE, if both are set.
std::optional<Group::LocalRank> launchers_local_rank();

/// With no WORLD_SIZE, a process that works alone. Throws Error for a missing or bad variable.
Rendezvous read_rendezvous(std::chrono::seconds timeout, const std::filesystem::path& file);

/// Waits for all ranks. Throws Error if they do not come in time, or if this build has no c10d.
std::unique_ptr<Transport> connect(const Rendezvous& rendezvous);

std::shared_ptr<Group> join_group(std::chrono::seconds timeout, const std::filesystem::path& file);

}  // namespace koila
