#pragma once

#include <string>

#include "compiler/import/draft/draft.h"
#include "compiler/import/draft/intent.h"

namespace koila {

class UnreadableAssumption : public IntentError {
 public:
  using IntentError::IntentError;
};

/// Makes guards of a condition such as "L['x'].size()[1] % 2 == 0". Throws Error if it is false at
/// the hints, and UnreadableAssumption if guards cannot express it.
void assume(Draft& draft, const std::string& condition);

}  // namespace koila
