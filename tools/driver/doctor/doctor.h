#pragma once

namespace koila {

/// Prints the versions and the devices, and on each device compares a chunked step with ATen's.
/// Throws Error, after it has tried them all, if any differs or fails.
void run_doctor(const char* version);

}  // namespace koila
