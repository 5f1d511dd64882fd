#pragma once

// The keys of Plan::objective that a resumed run need not repeat word for word.

namespace koila {

/// Two plans are of one model if either of these digests is equal. That of the files outlasts a
/// change to the importers, and that of the graph an export with other first weights.
inline constexpr const char* kModelFiles = "model files";
inline constexpr const char* kModelGraph = "model graph";

/// Present if the plan was compiled with --precision fp16.
inline constexpr const char* kFloat16 = "float16";

}  // namespace koila
