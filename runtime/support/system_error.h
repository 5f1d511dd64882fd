#pragma once

#include <cerrno>
#include <filesystem>
#include <string_view>
#include <system_error>

#include "runtime/support/fail.h"

namespace koila {

/// Throws "cannot VERB PATH: REASON" for a system call that failed.
[[noreturn]] inline void fail_to(std::string_view verb, const std::filesystem::path& path,
                                 int code = errno) {
  fail("cannot ", verb, " ", path.string(), ": ", std::generic_category().message(code));
}

}  // namespace koila
