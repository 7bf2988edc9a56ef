// Products on the matrix unit of Intel's processors. Only for x86-64.
#pragma once

#include "troupe/kernels/cpu/matmul_lanes.hpp"

namespace troupe::kernels::cpu {

/// Asks Linux for the use of the unit, which holds for all threads. False if there is none, or if
/// the system refuses.
bool request_amx();

void multiply_amx(const product& job);

}  // namespace troupe::kernels::cpu
