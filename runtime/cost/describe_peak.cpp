#include <iomanip>
#include <sstream>

#include "runtime/cost/simulate.h"
#include "runtime/plan/role.h"
#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"
#include "runtime/support/printable.h"

namespace koila {
namespace {

constexpr std::size_t kNamedValues = 4;

}  // namespace

std::string describe_peak(const Setting& setting, const Choice& choice) {
  const Trace traced = trace(setting, choice);
  std::int64_t weights = 0;
  std::int64_t inputs = 0;
  std::int64_t outputs = 0;
  std::int64_t others = 0;
  std::vector<Holding> named;
  for (const Holding& held : traced.at_peak) {
    const Role role = held.buffer->role;
    if (role == Role::temporary) {
      if (named.size() < kNamedValues) {
        named.push_back(held);
      } else {
        others += held.bytes;
      }
    } else if ((is_given(role) && !is_weight(role)) || role == Role::input_gradient) {
      inputs += held.bytes;
    } else if (role == Role::output || role == Role::output_gradient || role == Role::loss) {
      outputs += held.bytes;
    } else {
      weights += held.bytes;
    }
  }

  std::ostringstream text;
  std::int64_t rest = choice.peak_bytes;
  const auto line = [&](const std::string& what, std::int64_t bytes, const std::string& why = "") {
    rest -= bytes;
    if (bytes <= 0) return;
    text << "  " << std::left << std::setw(28) << what << ' ' << std::right << std::setw(10)
         << format_bytes(bytes) << why << '\n';
  };
  line("weights and gradients", weights);
  line("optimiser state", optimizer_bytes(setting), "  --optimizer none leaves it out");
  line("inputs", inputs);
  line("outputs", outputs);
  for (const Holding& held : named) {
    const Buffer& buffer = *held.buffer;
    line(printable(buffer.name), held.bytes,
         buffer.reason.empty() ? "" : "  " + printable(buffer.reason));
  }
  line("other activations", others);
  if (!traced.events.empty())
    line("parts of what is spilled", traced.events[traced.peak].staging_bytes);
  line("scratch and reserve", rest);
  return text.str();
}

}  // namespace koila
