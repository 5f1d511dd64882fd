#pragma once

// What the emulator tells a kernel that runs on the CPU. Kernels have no standard library.

namespace koila::testing {

struct LaunchState {
  struct Place {
    unsigned x;
    unsigned y;
  };
  Place thread;
  Place block;
  Place threads;
  Place blocks;
  void (*barrier)();
};

}  // namespace koila::testing
