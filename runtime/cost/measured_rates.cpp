#include "runtime/cost/measured_rates.h"

#include <sys/utsname.h>

#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

#include "runtime/io/atomic_file.h"
#include "runtime/io/cache_folder.h"
#include "runtime/support/digest.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

/// Raise it when the kernels' speed, or what a rate means, changes.
constexpr int kRatesVersion = 2;

/// Machines may share a home folder, and containers a host's name.
std::filesystem::path rates_file(const Machine& machine) {
  utsname host{};
  uname(&host);
  std::string processor;
  std::ifstream info("/proc/cpuinfo");
  while (std::getline(info, processor) && !processor.starts_with("model name")) processor.clear();
  const char* chosen = std::getenv(  // NOLINT(concurrency-mt-unsafe): read only
      machine.cuda ? "CUDA_VISIBLE_DEVICES" : "ATEN_CPU_CAPABILITY");
  const std::string key = concat(kRatesVersion, ' ', std::data(host.nodename), ' ', processor, ' ',
                                 machine.portable, machine.cuda, machine.cuda ? 1 : machine.threads,
                                 ' ', chosen == nullptr ? "" : chosen);
  const std::filesystem::path folder = cache_folder("rates");
  return folder.empty() ? folder : folder / concat(std::hex, digest(key));
}

std::vector<std::pair<std::string_view, double*>> fields_of(CostModel& rates) {
  auto& [f32, f64, f16, bf16] = rates.product_flops_per_second;
  return {{"call_seconds", &rates.call_seconds},
          {"f32_flops", &f32},
          {"f64_flops", &f64},
          {"f16_flops", &f16},
          {"bf16_flops", &bf16},
          {"convolution_flops", &rates.convolution_flops_per_second},
          {"map_flops", &rates.map_flops_per_second},
          {"cache_bytes", &rates.cache_bytes_per_second},
          {"memory_bytes", &rates.memory_bytes_per_second}};
}

}  // namespace

CostModel known_rates(const Machine& machine) {
  CostModel rates = cost_model_of(machine);
  std::ifstream file(rates_file(machine));
  std::string word;
  for (const auto& [name, rate] : fields_of(rates)) {
    if (!(file >> word >> *rate) || file.get() != '\n' || word != name || *rate < 1e-12 ||
        *rate > 1e20)
      return cost_model_of(machine);
  }
  rates.measured = true;
  return rates;
}

void keep_rates(const Machine& machine, const CostModel& rates) try {
  const std::filesystem::path path = rates_file(machine);
  if (path.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(path.parent_path(), ignored);
  AtomicFile file(path);
  CostModel copy = rates;
  for (const auto& [name, rate] : fields_of(copy)) file.write(concat(name, ' ', *rate, '\n'));
  file.commit();
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): see the header
}

}  // namespace koila
