#include "runtime/memory/gpu_allocator.h"

#include <c10/core/AllocatorConfig.h>

#include <atomic>
#include <string>

namespace koila {
namespace {

std::atomic<bool> owned = false;

}  // namespace

void own_gpu_allocator(bool own) {
  owned = own;
  const std::string settings = c10::CachingAllocator::getAllocatorSettings();
  if (!own || settings.find("expandable_segments") != std::string::npos) return;
  // LibTorch resets each setting that is not named again.
  c10::CachingAllocator::setAllocatorSettings(settings + (settings.empty() ? "" : ",") +
                                              "expandable_segments:True");
}

bool owns_gpu_allocator() { return owned; }

}  // namespace koila
