#pragma once

#include <tensorbus/tensorbus.h>

#include "tests/support/child.h"

namespace tensorbus::soak {

// A tensor of so many elements that counts up from `first`, with a view of it.
Value make_whole(Bus& bus, std::int64_t first, std::int64_t count);
// Throws unless the value is as its maker wrote it. Returns the number that it counts from.
std::int64_t check_whole(const Value& value);

// Hears the board's path, its number and a seed. Then it uses every route until it is
// killed.
void run_client(testing::Link& tormentor);

}  // namespace tensorbus::soak
