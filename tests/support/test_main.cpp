#include <cstdlib>

#include "tests/support/fixture.h"

int main(int argc, char** argv) {
  using namespace tensorbus::testing;  // NOLINT(google-build-using-namespace)
  ::testing::InitGoogleMock(&argc, argv);
  if (const auto status = Child::run_if_spawned(argc, argv, ::testing::Test::HasFailure)) return *status;

  // No test, and no process that a test starts, can reach the user's default broker.
  const TempFolder home;
  set_environment("XDG_RUNTIME_DIR", home.path());
  set_environment("TENSORBUS_SOCKET", home / "none.sock");
  set_environment("SLURM_JOB_ID", std::nullopt);
  if (secure_getenv("RC_PARAMS") == nullptr) set_environment("RC_PARAMS", "seed=1 max_success=300");
  return RUN_ALL_TESTS();
}
