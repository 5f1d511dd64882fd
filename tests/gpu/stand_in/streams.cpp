#include "tests/gpu/stand_in/streams.h"

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <utility>

#include "tests/gpu/stand_in/memory.h"

namespace koila::stand_in {
namespace {

struct Queue {
  std::deque<std::function<void()>> waiting;
  std::size_t done = 0;
};

/// How far a stream had been filled at some time.
struct Mark {
  std::shared_ptr<Queue> queue;
  std::size_t position = 0;
  std::int64_t waits_before = 0;
};

std::int64_t host_waits = 0;

std::map<cudaStream_t, std::shared_ptr<Queue>>& queues() {
  static auto* const kQueues =
      new std::map<cudaStream_t, std::shared_ptr<Queue>>{{nullptr, std::make_shared<Queue>()}};
  return *kQueues;
}

Mark mark_of(cudaStream_t stream) {
  const std::shared_ptr<Queue>& queue = queues().at(stream);
  return {queue, queue->done + queue->waiting.size(), host_waits};
}

Mark& mark_of(cudaEvent_t event) { return *reinterpret_cast<Mark*>(event); }

void run_to(const Mark& mark) {
  if (!mark.queue || mark.queue->done >= mark.position) return;
  const Access access;
  while (mark.queue->done < mark.position) {
    const std::function<void()> work = std::move(mark.queue->waiting.front());
    mark.queue->waiting.pop_front();
    ++mark.queue->done;
    work();
  }
}

cudaError_t wait_for(const Mark& mark) {
  run_to(mark);
  ++host_waits;
  return cudaSuccess;
}

/// The device is slow: nothing ends unless the host waits.
cudaError_t query(const Mark& mark) {
  const bool ended =
      !mark.queue || (host_waits > mark.waits_before && mark.queue->done >= mark.position);
  return ended ? cudaSuccess : cudaErrorNotReady;
}

}  // namespace

void enqueue(cudaStream_t stream, std::function<void()> work) {
  const auto lock = lock_device();
  queues().at(stream)->waiting.push_back(std::move(work));
}

void run_now(cudaStream_t stream, const std::function<void()>& work) {
  const Access access;
  run_to(mark_of(stream));
  work();
}

}  // namespace koila::stand_in

using namespace koila::stand_in;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  if (flags != cudaStreamNonBlocking) return cudaErrorNotSupported;
  const auto lock = lock_device();
  const auto queue = std::make_shared<Queue>();
  *stream = reinterpret_cast<cudaStream_t>(queue.get());
  queues()[*stream] = queue;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const auto lock = lock_device();
  return wait_for(mark_of(stream));
}

cudaError_t cudaDeviceSynchronize() {
  const auto lock = lock_device();
  for (const auto& [stream, queue] : queues()) wait_for(mark_of(stream));
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const auto lock = lock_device();
  enqueue(stream, [mark = mark_of(event)] { run_to(mark); });
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  enqueue(stream, [=] { function(data); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = reinterpret_cast<cudaEvent_t>(new Mark());
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &mark_of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto lock = lock_device();
  mark_of(event) = mark_of(stream);
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const auto lock = lock_device();
  return wait_for(mark_of(event));
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto lock = lock_device();
  return query(mark_of(event));
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
