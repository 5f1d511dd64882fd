#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tools/driver/run/rank_options.h"

namespace koila {

/// The arguments of `koila run`. An empty string is an option that was not given.
struct RunCommand {
  std::string plan;
  std::vector<std::string> inputs;
  std::string out;
  std::string budget;
  std::string trace;
  int steps = 1;
  std::uint64_t seed = 0;
  bool json = false;
  bool profile = false;
  RankOptions ranks;
};

void run(const RunCommand& command);

}  // namespace koila
