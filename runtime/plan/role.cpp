#include "runtime/plan/role.h"

#include <algorithm>
#include <array>

#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr std::array<std::string_view, 13> kNames{
    "input",  "parameter", "state",          "constant", "carried",         "seed",     "loss",
    "output", "gradient",  "input_gradient", "update",   "output_gradient", "temporary"};

}  // namespace

std::string_view name_of(Role role) { return kNames.at(static_cast<std::size_t>(role)); }

Role parse_role(std::string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) fail("'", name, "' is not a role");
  return static_cast<Role>(found - kNames.begin());
}

}  // namespace koila
