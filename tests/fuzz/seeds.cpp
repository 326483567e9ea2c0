// Usage: fuzz_seeds FOLDER    It writes sound inputs to start from, in a folder for each target.
#include <filesystem>
#include <fstream>
#include <iostream>
#include <random>
#include <sstream>

#include "client/src/api/ticket_text.h"
#include "proto/frames.h"
#include "proto/tensorbus.pb.h"
#include "tests/fuzz/rig.h"
#include "tests/support/safetensors_file.h"

int main(int argc, char** argv) try {
  using namespace tensorbus;  // NOLINT(google-build-using-namespace)
  if (argc != 2) throw std::runtime_error("name one folder");
  const auto write = [folder = std::filesystem::path(argv[1])](const char* target, int number,
                                                               std::string_view bytes) {
    create_directories(folder / target);
    std::ofstream(folder / target / ("seed-" + std::to_string(number)), std::ios::binary) << bytes;
  };

  std::mt19937 random(1);
  for (int number = 0; number < 64; ++number) {
    std::string script(200, '\0');
    for (char& byte : script) byte = static_cast<char>(random());
    write("requests", number, script);
    write("journal", number, fuzz::play(script));
  }
  std::ostringstream version1;
  version1 << std::ifstream(MODEL_FOLDER "/journal-1.bin", std::ios::binary).rdbuf();
  write("journal", 64, version1.str());
  proto::FrameWriter frames;
  wire::Request request;
  request.set_delete_name("name");
  frames.append(request);
  frames.append(request, std::make_shared<base::Fd>());
  write("frames", 0, "\5\1\1" + std::string(frames.unwritten()));
  write("ticket", 0, detail::ticket_text({1, {0xabcdef, 3}}));
  write("safetensors", 0,
        testing::safetensors(
            R"({"__metadata__":{"format":"pt"},"a":{"dtype":"F4","shape":[1,2],"data_offsets":[0,1]},)"
            R"("b":{"dtype":"I16","shape":[2,1],"data_offsets":[1,5]}})",
            "12345"));
  write("safetensors", 1,
        testing::safetensors(
            R"({"__metadata__":{"tensorbus.views":"{\"version\":1,\"storages\":[{\"bytes\":9,\"views\":{)"
            R"(\"a\":{\"offset\":4,\"strides\":[-1,2]},\"b\":{\"offset\":2,\"strides\":[0]}}}]}"},)"
            R"("a":{"dtype":"U8","shape":[2,2],"data_offsets":[0,4]},)"
            R"("b":{"dtype":"I16","shape":[1],"data_offsets":[4,6]}})",
            "123414"));
  write("safetensors", 2,
        testing::safetensors(
            R"({"__metadata__":{"tensorbus.checksum":"0","tensorbus.value":"{\"version\":1,\"tag\":\"t\",)"
            R"(\"metadata\":{\"bytes\":\"ff\"},\"value\":{\"composite\":\"c\",\"fields\":[[1,{\"tuple\":)"
            R"([null,true,-1,0.5,\"s\",{\"real\":\"7ff8000000000000\"},{\"bytes\":\"00\"}]}],[\"k\",)"
            R"({\"dict\":[[\"d\",[{\"tensor\":\"a\",\"framework\":\"torch\",\"parameter\":true},)"
            R"({\"tensor\":\"b\",\"same_as\":\"a\"},{\"storage\":\"c\"}]]]}]]}}"},)"
            R"("a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},)"
            R"("b":{"dtype":"U8","shape":[1],"data_offsets":[1,2]},)"
            R"("c":{"dtype":"U8","shape":[1],"data_offsets":[2,3]}})",
            "112"));
} catch (const std::exception& failure) {
  std::cerr << "fuzz_seeds: " << failure.what() << '\n';
  return EXIT_FAILURE;
}
