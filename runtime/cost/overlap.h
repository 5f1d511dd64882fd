#pragma once

// Beside a GPU, a sweep's weights can come in during the sweep before it, and its gradients leave
// during the one after. That takes memory, so it is granted where the chosen chunks leave room.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/cost/simulate.h"

namespace koila {

class Overlaps {
 public:
  struct Copy {
    std::int64_t bytes = 0;
    double seconds = 0;
  };
  /// A sweep that stages whole what its chunks share.
  struct Visit {
    int sweep = 0;
    Copy weights;
    Copy gradients;
    double seconds = 0;  // of its own work
  };

  /// Each outermost step in turn, with the most that is held during it. A visit comes before its
  /// step.
  void add_step(std::int64_t peak) { peaks_.push_back(peak); }
  void add_visit(const Visit& visit);
  /// Nothing overlaps across this place.
  void interrupt() { follows_ = false; }

  /// Changes the choice's staging, peak and time. With no budget, it grants what the staging says.
  void grant(std::optional<std::int64_t> budget, Choice& choice);

 private:
  struct Placed {
    Visit visit;
    std::size_t step = 0;
    bool follows = false;
  };

  std::vector<std::int64_t> peaks_;
  std::vector<Placed> visits_;
  bool follows_ = false;
};

}  // namespace koila
