#pragma once

namespace koila {

struct CostModel;
struct Machine;
struct Plan;

/// This machine's rates. Unless they are in the cache, it times a few kernels, which takes about
/// half a second and 64 MiB outside any budget. It keeps them unless the machine was busy.
CostModel calibrate(const Machine& machine);

/// Makes sure of the rates that a plan's summary and report predict with, if it is for the CPU and
/// its step takes longer than measuring does.
void calibrate_for(const Plan& plan);

}  // namespace koila
