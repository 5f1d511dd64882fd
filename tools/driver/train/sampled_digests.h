#pragma once

// A checkpoint of version 1 knows its data and frozen weights by these digests of a few bytes.

#include <string>

#include "tools/driver/train/dataset.h"

namespace koila {

std::string sampled_digest(const Dataset& data);
std::string sampled_digest(const at::Tensor& weight);

}  // namespace koila
