#pragma once

#include <string>

#include "compiler/import/context/import_context.h"
#include "compiler/import/context/intent.h"

namespace koila {

class UnreadableAssumption : public IntentError {
 public:
  using IntentError::IntentError;
};

/// Makes guards of a condition such as "L['x'].size()[1] % 2 == 0". Throws Error if it is false at
/// the hints, and UnreadableAssumption if guards cannot express it.
void assume(ImportContext& context, const std::string& condition);

}  // namespace koila
