#include "tests/fuzz/rig.h"
#include "tests/fuzz/target.h"

namespace tensorbus::fuzz {

void try_input(std::string_view input) {
  can_restore(input);
  for (const bool is_upgrade : {false, true}) can_restore_version1(input, is_upgrade);
}

}  // namespace tensorbus::fuzz
