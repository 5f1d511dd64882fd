#pragma once

// What the programs' command lines have in common.

#include <c10/util/Exception.h>

#include <CLI/CLI.hpp>
#include <exception>
#include <functional>
#include <iostream>
#include <string>

#include "runtime/support/budget.h"
#include "runtime/support/printable.h"
#include "tools/driver/usage_error.h"

namespace koila {

/// Accepts "auto", a percentage or a size.
inline CLI::Validator is_budget() { return {budget_problem, ""}; }

/// All of a program's main(). `define` adds the options, with callbacks that do the work. Returns
/// 0, or after a message, 1 for bad input and 2 for bad usage.
inline int run_command_line(const std::string& name, const std::string& description, int count,
                            char** arguments, const std::function<void(CLI::App&)>& define) {
  constexpr int kBadInput = 1;
  constexpr int kBadUsage = 2;
  const PrintableStream out(std::cout);
  const PrintableStream errors(std::cerr);
  const auto report = [&](const char* message, int status) {
    std::cerr << name << ": " << message << '\n';
    return status;
  };

  CLI::App app(description, name);
  try {
    app.set_version_flag("--version", name + " " KOILA_VERSION);
    define(app);
    app.parse(count, arguments);
    return std::cout.flush() ? 0 : report("cannot write to standard output", kBadInput);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadUsage;
  } catch (const UsageError& error) {
    return report(error.what(), kBadUsage);
  } catch (const c10::Error& error) {
    return report(error.what_without_backtrace(), kBadInput);
  } catch (const std::exception& error) {
    return report(error.what(), kBadInput);
  }
}

}  // namespace koila
