#pragma once

#include <CLI/CLI.hpp>

#include "tools/driver/run/rank_options.h"

namespace koila {

inline void add_rank_options(CLI::App& command, RankOptions& options) {
  constexpr std::int64_t kMost = 1'000'000'000;
  constexpr std::int64_t kWeek = std::int64_t{7} * 24 * 3600;
  command.add_option("--shares", options.shares, "Each rank's part of a batch, such as 3,1,0")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::Range(std::int64_t{0}, kMost));
  command.add_option("--timeout", options.timeout, "Seconds that a rank waits for the others")
      ->check(CLI::Range(std::int64_t{1}, kWeek))
      ->capture_default_str();
  command.add_option("--store", options.store,
                     "A new file through which ranks find each other, in place of MASTER_ADDR");
  command.add_flag("--tf32", options.tf32,
                   "On a GPU, round float32 products and convolutions to TF32, which is faster");
}

}  // namespace koila
