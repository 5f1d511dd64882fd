#pragma once

// What the CPU kernels take from LibTorch: threads, memory and a matrix product.

#include <c10/util/FunctionRef.h>

#include <cstdint>

#include "runtime/kernels/backend.h"
#include "runtime/shape/size.h"

namespace koila::cpu {

int thread_count();

/// How many threads are worth waking for this many simple operations on elements.
int threads_for(std::int64_t operations);

/// Cuts [0, count) into `shares` even ranges, and calls work(share, begin, end) on a thread each.
void share_out(std::int64_t count, int shares,
               c10::function_ref<void(int, std::int64_t, std::int64_t)> work);

/// Calls work(thread, task) for each of [0, count). A thread starts on an even range of its own,
/// and then helps the others, so a slow core holds up no more than one task.
void take_tasks(std::int64_t count, int threads, c10::function_ref<void(int, std::int64_t)> work);

/// A scratch bound of constant sizes, for this thread's machine.
std::int64_t allowance(const Size& bound);
Scratch allocate(std::int64_t bytes);

/// out = [out +] a b, for f32 or f64 matrices as matmul takes them.
void aten_multiply(const Array& out, const Array& a, const Array& b, bool accumulate);

}  // namespace koila::cpu
