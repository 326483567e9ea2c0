#include "tests/support/fixture.h"
#include "tests/support/safetensors_file.h"

namespace tensorbus::testing {
namespace {

using Examples = BusTest;

TEST_F(Examples, TheDemoRunsToItsEnd) {
  const Outcome demo = run({EXAMPLES_FOLDER "/demo"});
  EXPECT_EQ(demo.status, 0) << demo.err;
  EXPECT_THAT(demo.out, AllOf(HasSubstr("2 storages, 64 MiB in use"), HasSubstr("the memory came back")));
}

TEST_F(Examples, TheConsumerGetsWhatTheProducerLeft) {
  EXPECT_EQ(run({EXAMPLES_FOLDER "/producer"}).status, 0);
  EXPECT_THAT(run({EXAMPLES_FOLDER "/consumer"}).out,
              ::testing::EndsWith("frame 9: first pixel 9, red is a view\n"));
}

TEST_F(Examples, ModelWorkersCompareWithTheFile) {
  const TempFolder folder;
  const std::string file = folder / "model.safetensors";
  const std::string header = R"({"w":{"dtype":"U8","shape":[2,2],"data_offsets":[0,4]}})";
  write_file(file, safetensors(header, "abcd"));
  ASSERT_EQ(run({program("tensorbus"), "load", "model", file}).status, 0);
  const std::string worker = EXAMPLES_FOLDER "/model_worker";
  Process second({worker, "model", file, "1", "2"});
  EXPECT_THAT(run({worker, "model", file, "0", "2"}).out,
              AllOf(HasSubstr("all 1 tensors equal the file's"), HasSubstr("2 workers: PSS")));
  EXPECT_EQ(second.wait(), 0);

  write_file(file, safetensors(header, "abcx"));
  EXPECT_THAT(run({worker, "model", file}).err, HasSubstr("\"w\" differs from the file"));
}

}  // namespace
}  // namespace tensorbus::testing
