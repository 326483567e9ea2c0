// Processes that see other GPUs, or none.
#include <nlohmann/json.hpp>

#include "tests/cuda/fixture.h"
#include "tests/support/raw_client.h"
#include "tests/support/safetensors_file.h"

namespace tensorbus::testing {
namespace {

using CudaDevices = CudaTest;
using nlohmann::json;

TEST_F(CudaDevices, AGpuIsFoundByItsUuidUnderAnyIndex) {
  if (gpu_count() < 2) GTEST_SKIP() << "it takes two GPUs";
  bus.put("both",
          List{make(bus, Sort::borrowed, 4096, 10), filled(bus.empty({4096}, DType::uint8, gpu1), 11)});
  bus.put("second", bus.get("both").list()[1]);
  Child reversed = Child::spawn([](Link& parent) {
    set_environment("CUDA_VISIBLE_DEVICES", parent.hear());
    const List both = connect().get("both").list();
    EXPECT_TRUE(both[0].tensor().storage().device() == gpu1 && is_all(both[0].tensor(), 10));
    EXPECT_TRUE(both[1].tensor().storage().device() == gpu0 && is_all(both[1].tensor(), 11));
    EXPECT_EQ(connect().share(both[0], Copy::always).tensor().storage().device(), gpu1);
  });
  reversed.say(uuid_of(1) + "," + uuid_of(0));
  Child only_second = Child::spawn([](Link& parent) {
    set_environment("CUDA_VISIBLE_DEVICES", parent.hear());
    const Tensor second = connect().get("second").tensor();
    EXPECT_TRUE(second.storage().device() == gpu0 && is_all(second, 11));
    EXPECT_FAILS(connect().get("both"), unavailable,
                 "cannot use " + parent.hear() + ": this process sees only cuda:0");
  });
  only_second.say(uuid_of(1));
  only_second.say(uuid_of(0));
  EXPECT_EQ(reversed.wait(), 0);
  EXPECT_EQ(only_second.wait(), 0);
}

TEST_F(CudaDevices, AReceiverThatCannotSeeTheGpuIsToldWhichAndConsumesNothing) {
  Routes routes(bus);
  Child blind = Child::spawn([](Link& parent) {
    set_environment("CUDA_VISIBLE_DEVICES", "");
    Routes in(connect());
    const std::string uuid = parent.hear();
    for (const Route route : all_routes) {
      parent.say();
      const std::string word = parent.hear();
      EXPECT_FAILS(in.receive(route, word), unavailable,
                   "cannot use " + uuid + ": the CUDA driver does not start");
    }
    EXPECT_EQ(connect().inspect("route").value.tensor().storage().device_uuid(), uuid);
  });
  blind.say(uuid_of(0));
  const Tensor weights = make(bus, Sort::owned, 4096, 1);
  std::map<Route, std::string> words;
  for (const Route route : all_routes) {
    blind.hear();
    blind.say(words[route] = routes.send(route, weights));
  }
  EXPECT_EQ(blind.wait(), 0);
  for (const Route route : all_routes)
    EXPECT_EQ(routes.receive(route, words[route]).tensor().storage(), weights.storage());
}

TEST_F(CudaDevices, AClientThatHasNotSeenTheGpuGetsTheValuesBeforeOneThereAndThenAnError) {
  Channel jobs = bus.channel("jobs");
  jobs.send(1);
  jobs.send(make(bus, Sort::owned, 4096, 1));
  jobs.flush();
  RawClient raw(broker.socket());
  raw.open_channel("jobs");
  wire::Request request;
  request.mutable_receive()->set_handle(1);
  request.mutable_receive()->set_most(10);
  EXPECT_EQ(raw.call(request).bundles_size(), 1);
  EXPECT_THAT(raw.call(request).failure().message(), HasSubstr("has not said that it sees"));
  EXPECT_TRUE(is_all(jobs.recv(no_wait).tensor(), 1));
}

Outcome cli_without_a_gpu(std::vector<std::string> words) {
  words.insert(words.begin(), {"env", "CUDA_VISIBLE_DEVICES=", program("tensorbus")});
  return run(words);
}

TEST_F(CudaDevices, TheCommandLineLoadsToAGpuAndListsItWithoutOne) {
  const TempFolder folder;
  write_file(folder / "in.safetensors",
             safetensors(R"({"w":{"dtype":"U8","shape":[5],"data_offsets":[0,5]}})", "hello"));
  const Outcome refused = cli_without_a_gpu({"load", "model", folder.path(), "--device", "cuda:0"});
  EXPECT_THAT(refused.err, HasSubstr("cannot use cuda:0"));
  EXPECT_EQ(cli_without_a_gpu({"load", "model", folder.path(), "--device", "cuda:x"}).status, 2);
  ASSERT_EQ(run({program("tensorbus"), "load", "model", folder.path(), "--device", "cuda:0"}).err, "");
  const Tensor loaded = bus.get("model").at("w").tensor();
  EXPECT_TRUE(loaded.storage().readonly() && loaded.storage().device() == gpu0);
  EXPECT_EQ(bytes_on_gpu(loaded), "hello");
  ASSERT_EQ(run({program("tensorbus"), "save", "model", folder / "out"}).err, "");
  EXPECT_TRUE(read_file(folder / "out").ends_with("hello"));

  bus.put("loan", make(bus, Sort::borrowed, 4096, 1));
  EXPECT_THAT(cli_without_a_gpu({"ls"}).out, AllOf(HasSubstr("ON GPUS"), HasSubstr("4 KiB")));
  EXPECT_EQ(json::parse(cli_without_a_gpu({"ls", "--json"}).out)[1]["device_bytes"], 5);
  EXPECT_THAT(cli_without_a_gpu({"show", "loan"}).out,
              HasSubstr("cuda  4 KiB  on " + uuid_of(0) + "  borrowed\n"));
  EXPECT_EQ(json::parse(cli_without_a_gpu({"show", "model", "--json"}).out)["storages"][0]["device"],
            uuid_of(0));
  EXPECT_THAT(cli_without_a_gpu({"stats"}).out, AllOf(HasSubstr(uuid_of(0)), HasSubstr("name \"loan\"")));
  const json device = json::parse(cli_without_a_gpu({"stats", "--json"}).out)["devices"][0];
  EXPECT_EQ(device["live_bytes"], 5);
  EXPECT_EQ(device["borrowed_bytes"], 4096);
}

}  // namespace
}  // namespace tensorbus::testing
