// A block's threads are fibers. They switch by _longjmp, since swapcontext makes a system call.

#include "tests/gpu_source/blocks.h"

#include <setjmp.h>
#include <ucontext.h>

#include <array>
#include <mutex>

#include "runtime/kernels/cuda/map_arguments.h"

namespace koila::testing {
namespace {

struct Fiber {
  alignas(16) std::array<char, 64 << 10> stack;
  jmp_buf place;
  bool started;
};

struct Scheduler {
  std::array<Fiber, gpu::kThreads> fibers;
  jmp_buf place;
  Fiber* running;
  void (*entry)(const void*);
  const void* arguments;
  unsigned ended;
  bool reversed;
} scheduler;

void yield() {
  if (_setjmp(scheduler.running->place) == 0) _longjmp(scheduler.place, 1);
}

[[noreturn]] void run_threads() {
  while (true) {
    scheduler.entry(scheduler.arguments);
    ++scheduler.ended;
    yield();
  }
}

void resume(Fiber& fiber) {
  scheduler.running = &fiber;
  if (_setjmp(scheduler.place) != 0) return;
  if (fiber.started) _longjmp(fiber.place, 1);
  fiber.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.data(), .ss_size = fiber.stack.size()};
  makecontext(&context, run_threads, 0);
  setcontext(&context);
}

unsigned in_order(unsigned turn, unsigned count) {
  return scheduler.reversed ? count - 1 - turn : turn;
}

void run_block(LaunchState& state) {
  const unsigned threads = state.threads.x;
  for (scheduler.ended = 0; scheduler.ended == 0;) {
    for (unsigned turn = 0; turn < threads; ++turn) {
      state.thread.x = in_order(turn, threads);
      resume(scheduler.fibers[state.thread.x]);
    }
  }
  if (scheduler.ended == threads) return;
  for (Fiber& fiber : scheduler.fibers) fiber.started = false;
  fail("only some threads of a block met a barrier");
}

}  // namespace

void run_blocks(void (*entry)(const void*), LaunchState& state, const gpu::Launch& launch) {
  require(launch.threads >= 1 && launch.threads <= gpu::kThreads && launch.blocks >= 1 &&
              launch.shares >= 1 && launch.shares <= 65535,
          "CUDA would refuse ", launch.blocks, " by ", launch.shares, " blocks of ",
          launch.threads);
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  scheduler.entry = entry;
  scheduler.arguments = launch.arguments;
  scheduler.reversed = !scheduler.reversed;
  state = {
      .threads = {launch.threads, 1}, .blocks = {launch.blocks, launch.shares}, .barrier = yield};
  for (unsigned turn = 0; turn < launch.blocks * launch.shares; ++turn) {
    const unsigned block = in_order(turn, launch.blocks * launch.shares);
    state.block = {block % launch.blocks, block / launch.blocks};
    run_block(state);
  }
}

}  // namespace koila::testing
