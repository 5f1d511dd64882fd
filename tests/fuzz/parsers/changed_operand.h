#pragma once

#include <random>
#include <string>
#include <string_view>

namespace koila {

/// An ONNX model that is still well formed, with one operand made constant, an input, absent or
/// another value, or given another shape. Changes to bytes almost never give those.
std::string with_operand_changed(std::string_view model, std::mt19937& random);

}  // namespace koila
