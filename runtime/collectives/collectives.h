#pragma once

// The koila:: kernels through which a plan reaches other ranks.

#include <vector>

#include "runtime/collectives/group.h"

namespace koila {

/// While it lives, this thread's collectives use the group.
class GroupScope {
 public:
  explicit GroupScope(Group& group);
  GroupScope(const GroupScope&) = delete;
  GroupScope& operator=(const GroupScope&) = delete;
  ~GroupScope();
};

/// While it lives, this thread's transfers wait to be sent together, and keep their tensors.
class HeldTransfers {
 public:
  HeldTransfers();
  HeldTransfers(const HeldTransfers&) = delete;
  HeldTransfers& operator=(const HeldTransfers&) = delete;
  ~HeldTransfers();

  void add(const std::vector<Message>& messages);
  void send();

 private:
  std::vector<Message> messages_;
};

}  // namespace koila
