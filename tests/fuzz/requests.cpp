#include "tests/fuzz/rig.h"
#include "tests/fuzz/target.h"

namespace tensorbus::fuzz {

void try_input(std::string_view input) { play(input); }

}  // namespace tensorbus::fuzz
