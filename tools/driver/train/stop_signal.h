#pragma once

#include <atomic>
#include <csignal>

namespace koila {

/// While it lives, the first SIGINT or SIGTERM is only noted. The same one again ends the process.
class StopSignal {
 public:
  StopSignal() {
    last_signal = 0;
    struct sigaction action{};
    action.sa_handler = [](int signal) { last_signal = signal; };
    action.sa_flags = SA_RESETHAND | SA_RESTART;
    ::sigaction(SIGINT, &action, &old_interrupt_);
    ::sigaction(SIGTERM, &action, &old_terminate_);
  }
  StopSignal(const StopSignal&) = delete;
  StopSignal& operator=(const StopSignal&) = delete;
  ~StopSignal() {
    ::sigaction(SIGINT, &old_interrupt_, nullptr);
    ::sigaction(SIGTERM, &old_terminate_, nullptr);
  }

  /// The signal's number, or 0.
  [[nodiscard]] int received() const { return last_signal; }

 private:
  static inline std::atomic<int> last_signal = 0;  // any thread may run the handler
  struct sigaction old_interrupt_{};
  struct sigaction old_terminate_{};
};

}  // namespace koila
