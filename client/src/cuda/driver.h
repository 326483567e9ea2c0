#pragma once

#include <string_view>

#include "client/src/cuda/api.h"

namespace tensorbus::cuda {

// Loads and starts the driver the first time. Throws unavailable, with the reason.
const api::Calls& driver();

// Whether this process has called driver(). False in a forked child, where no CUDA call may be made.
bool is_started();

// Throws "cannot <action>: <the driver's reason>", as out_of_memory or unavailable.
void check(api::Result result, std::string_view action);

}  // namespace tensorbus::cuda
