#pragma once

#include "koila/error.h"

namespace koila {

/// An option is misspelt, whatever the model is.
class UsageError : public Error {
 public:
  using Error::Error;
};

}  // namespace koila
