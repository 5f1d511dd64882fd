#pragma once

namespace koila::cuda {

/// Of the device with this index: 75 for sm_75, 90 for sm_90, and so on.
int compute_capability(int device);

}  // namespace koila::cuda
