#include "runtime/memory/cuda/cuda_copy_streams.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <array>

#include "runtime/kernels/cuda/cudart/context.h"

namespace koila::cuda {
namespace {

/// Memory that is not pinned passes through a pinned buffer of this size.
constexpr std::int64_t kBounceBytes = std::int64_t{8} << 20U;
/// The driver is slower than that at shorter runs, and at so many copies for one view.
constexpr std::int64_t kLeastDirectRun = 64;
constexpr std::int64_t kMostDirectCopies = 256;

bool is_pinned(const void* data) {
  // CUDA 13's runtime writes 64 bytes more than CUDA 12's header declares, and may be the one in
  // use.
  std::array<cudaPointerAttributes, 4> room{};
  check(cudaPointerGetAttributes(room.data(), data));
  return room[0].type == cudaMemoryTypeHost;
}

/// Has the driver's thread fill or empty a bounce buffer, when the stream comes this far.
void copy_on_host(cudaStream_t stream, const Transfer& transfer, std::int64_t first,
                  std::span<std::byte> bounce) {
  struct Job {
    Transfer transfer;
    std::int64_t first;
    std::span<std::byte> bounce;
  };
  auto job = std::make_unique<Job>(Job{transfer, first, bounce});
  const cudaHostFn_t work = [](void* data) {
    const std::unique_ptr<Job> own(static_cast<Job*>(data));
    copy_part(own->transfer, own->first, own->bounce);
  };
  check(cudaLaunchHostFunc(stream, work, job.get()));
  std::ignore = job.release();
}

/// False, with nothing done, unless the driver can copy it well by itself.
bool copy_directly(cudaStream_t stream, const Transfer& transfer, std::byte* staged) {
  const StridedBytes& strided = transfer.strided;
  const bool fetches = transfer.direction == Direction::fetch;
  if (!is_pinned(transfer.host.data())) return false;
  if (strided.loops.empty()) {
    std::byte* host = transfer.host.data() + strided.start;
    check(cudaMemcpyAsync(fetches ? staged : host, fetches ? host : staged, strided.run,
                          cudaMemcpyDefault, stream));
    return true;
  }
  const auto [rows, pitch] = strided.loops.front();
  const std::int64_t run = strided.run;
  const std::int64_t copies = strided.bytes / run / rows;
  if (run < kLeastDirectRun || pitch > INT32_MAX || copies > kMostDirectCopies) return false;
  for (std::int64_t i = 0; i < copies; ++i) {
    std::byte* host = transfer.host.data() + strided.start_of(i * rows);
    std::byte* device = staged + (i * rows * run);
    check(fetches
              ? cudaMemcpy2DAsync(device, run, host, pitch, run, rows, cudaMemcpyDefault, stream)
              : cudaMemcpy2DAsync(host, pitch, device, run, run, rows, cudaMemcpyDefault, stream));
  }
  return true;
}

class CudaCopyStreams final : public CopyStreams {
 public:
  /// Waits, so that nothing is still copying when its memory is freed.
  ~CudaCopyStreams() override {
    for (int stream_index = 0; stream_index < kCopyStreams; ++stream_index)
      cudaStreamSynchronize(streams_[stream_index]);
  }

  [[nodiscard]] bool overlap() const override { return true; }

  // A wait is for what the event had recorded by then, so one event serves all.
  void order(int first, int then) override {
    event_.record(streams_.at(first));
    event_.block(streams_.at(then));
  }

  void copy(int stream_index, const Transfer& transfer, std::byte* staged) override {
    cudaStream_t stream = streams_.at(stream_index);
    const std::int64_t total = transfer.strided.bytes;
    if (total == 0 || copy_directly(stream, transfer, staged)) return;
    c10::DataPtr& buffer = bounces_.at(stream_index);
    if (!buffer) buffer = at::getHostAllocator(c10::kCUDA)->allocate(kBounceBytes);
    for (std::int64_t first = 0; first < total; first += kBounceBytes) {
      const std::span bounce(static_cast<std::byte*>(buffer.get()),
                             std::min(kBounceBytes, total - first));
      if (transfer.direction == Direction::fetch) {
        copy_on_host(stream, transfer, first, bounce);
        check(cudaMemcpyAsync(staged + first, bounce.data(), bounce.size(), cudaMemcpyDefault,
                              stream));
      } else {
        check(cudaMemcpyAsync(bounce.data(), staged + first, bounce.size(), cudaMemcpyDefault,
                              stream));
        copy_on_host(stream, transfer, first, bounce);
      }
    }
  }

 private:
  std::array<c10::cuda::CUDAStream, kKernels + 1> streams_{c10::cuda::getStreamFromPool(),
                                                           c10::cuda::getStreamFromPool(),
                                                           c10::cuda::getCurrentCUDAStream()};
  c10::Event event_{c10::kCUDA};
  std::array<c10::DataPtr, kCopyStreams> bounces_;
};

}  // namespace

std::unique_ptr<CopyStreams> open_copy_streams() { return std::make_unique<CudaCopyStreams>(); }

}  // namespace koila::cuda
