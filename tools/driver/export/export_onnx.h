#pragma once

#include <cstddef>
#include <filesystem>

namespace koila {

/// Writes a copy of an ONNX model with a checkpoint's weights, and returns how many those were.
/// It undoes what the importer does to weights: a tied transpose gets its weight's new values, and
/// weights that were merged are stored apart. If the model's weights are external, the copy's go
/// into OUTPUT.data. Throws Error, before anything is written, if a weight has no place.
std::size_t export_onnx(const std::filesystem::path& model, const std::filesystem::path& checkpoint,
                        const std::filesystem::path& output);

}  // namespace koila
