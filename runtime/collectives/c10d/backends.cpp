#include "runtime/collectives/c10d/backends.h"

#include <sys/file.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <thread>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <utility>

#include "runtime/io/input_file.h"
#include "runtime/kernels/cuda_library.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

using Store = c10::intrusive_ptr<c10d::Store>;
using Kind = c10d::ProcessGroup::BackendType;

/// A FileStore appends to its file, and removes it in the end, so it must not get another.
void check_is_store(const std::filesystem::path& path) {
  if (!std::filesystem::exists(path)) return;
  const InputFile file(path);
  ::flock(file.descriptor(), LOCK_SH);  // a FileStore writes under this lock
  // Its records are a key and a value, each after a length of 4 bytes.
  // The size is asked for again, since the file may have been opened in the middle of a record.
  std::string start(std::min<std::uintmax_t>(std::filesystem::file_size(path), 32), ' ');
  file.read(0, std::as_writable_bytes(std::span(start)));
  const std::string key = start.substr(std::min<std::size_t>(start.size(), 4));
  if (!start.empty() && !key.starts_with("refcount/") && !key.starts_with("/koila/"))
    fail(path.string(), " holds something other than a store. Name a new file");
}

Store open_store(const Rendezvous& rendezvous) {
  if (!rendezvous.file.empty()) {
    check_is_store(rendezvous.file);
    const Store store =
        c10::make_intrusive<c10d::FileStore>(rendezvous.file.string(), rendezvous.size);
    store->setTimeout(rendezvous.timeout);
    // Two jobs in one file could take each other's ranks.
    if (!rendezvous.restartable && store->add(concat("koila/starts/", rendezvous.rank), 1) > 1) {
      fail(rendezvous.file.string(), " has been used by another rank ", rendezvous.rank,
           ". Name a new file for each job");
    }
    return store;
  }
  c10d::TCPStoreOptions options;
  options.port = rendezvous.port;
  options.isServer = rendezvous.serves;
  options.waitWorkers = false;
  options.timeout = rendezvous.timeout;
  return c10::make_intrusive<c10d::TCPStore>(rendezvous.host, options);
}

/// A name for this start of the job, the same on all ranks and new to the store.
///
/// torchrun keeps one store through all restarts, with the addresses of processes that are gone.
/// Its restart count is no such name: an agent counts only its own workers' failures, and not the
/// restarts that other nodes cause. So each rank draws a ticket that was never drawn before, and
/// rank 0 answers it with its own. Rank 0 may first see a dead rank's ticket, and goes on
/// answering until each rank has confirmed.
std::string agree_on_start(c10d::Store& store, const Rendezvous& rendezvous) {
  using Clock = std::chrono::steady_clock;
  std::string ticket = concat(store.add("koila/tickets", 1));
  const auto asking = [](int rank) { return concat("koila/asks/", rank); };
  const auto answer = [](const std::string& asked) { return "koila/answers/" + asked; };
  const auto confirming = [](const std::string& start, int rank) {
    return concat("koila/", start, "/joined/", rank);
  };
  if (rendezvous.rank != 0) {
    store.set(asking(rendezvous.rank), ticket);
    std::string start = store.get_to_str(answer(ticket));
    store.set(confirming(start, rendezvous.rank), ticket);
    return start;
  }
  std::map<int, std::string> waiting;  // with the ticket that was last answered
  for (int rank = 1; rank < rendezvous.size; ++rank) waiting[rank];
  for (const auto deadline = Clock::now() + rendezvous.timeout; !waiting.empty();) {
    if (Clock::now() > deadline) fail("rank ", waiting.begin()->first, " did not come in time");
    for (auto& [rank, answered] : waiting) {
      const std::string asked = store.get_to_str(asking(rank));
      if (std::exchange(answered, asked) != asked) store.set(answer(asked), ticket);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    std::erase_if(waiting,
                  [&](const auto& one) { return store.check({confirming(ticket, one.first)}); });
  }
  return ticket;
}

c10::intrusive_ptr<c10d::ProcessGroup> open_backends(const Rendezvous& rendezvous) {
  const Store store = open_store(rendezvous);
  const std::string start = agree_on_start(*store, rendezvous);
  const auto keys_for = [&](const char* backend) -> Store {
    return c10::make_intrusive<c10d::PrefixStore>(concat("koila/", start, "/", backend), store);
  };
  auto group = c10::make_intrusive<c10d::ProcessGroup>(store, rendezvous.rank, rendezvous.size);
  group->setDefaultBackend(Kind::GLOO);
  group->setBackend(c10::kCPU, Kind::GLOO,
                    c10::make_intrusive<c10d::ProcessGroupGloo>(
                        keys_for("gloo"), rendezvous.rank, rendezvous.size,
                        c10d::ProcessGroupGloo::Options::create_default(rendezvous.timeout)));
  if (!cuda_library_problem().empty()) return group;
  if (const auto nccl = KOILA_CUDA_IMPORT(make_nccl_backend)(keys_for("nccl"), rendezvous)) {
    group->setBackend(c10::kCUDA, Kind::NCCL, nccl);
  }
  return group;
}

}  // namespace

c10::intrusive_ptr<c10d::ProcessGroup> open_process_group(const Rendezvous& rendezvous) {
  try {
    return open_backends(rendezvous);
  } catch (const std::exception& error) {
    fail("rank ", rendezvous.rank, " of ", rendezvous.size,
         " could not join the others: ", message_of(error));
  }
}

}  // namespace koila
