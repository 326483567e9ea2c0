#include <pty.h>
#include <array>
#include <nlohmann/json.hpp>

#include "tests/support/fixture.h"
#include "tests/support/safetensors_file.h"

namespace tensorbus::testing {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

std::string entry(const std::string& dtype, const std::string& shape, int begin, int end) {
  return R"({"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + json{begin, end}.dump() +
         "}";
}

std::string one_tensor(const std::string& name, const std::string& data) {
  const int size = static_cast<int>(data.size());
  return safetensors("{\"" + name + "\":" + entry("U8", json{size}.dump(), 0, size) + "}", data);
}

std::string bytes_of(const Value& value) {
  std::string bytes(value.tensor().size_bytes(), '\0');
  value.tensor().copy_to(bytes.data());
  return bytes;
}

class Cli : public BusTest {
 protected:
  Cli() : BusTest({.arguments = {"--quota=32MiB"}}) {}

  static Outcome cli(std::vector<std::string> words) {
    words.insert(words.begin(), program("tensorbus"));
    return run(words);
  }

  // The message of a load that must fail, and leave the name as it was.
  std::string refusal(const fs::path& source) {
    const std::uint64_t version = bus.put("model", "old");
    const Outcome outcome = cli({"load", "model", source});
    EXPECT_EQ(outcome.status, 1);
    EXPECT_EQ(bus.get_versioned("model").version, version);
    EXPECT_EQ(bus.stats().reserved_bytes, 0);
    return outcome.err;
  }

  std::string refusal_of_file(const std::string& content) {
    write_file(file, content);
    return refusal(file);
  }

  std::string refusal_of_index(const std::string& content) {
    write_file(folder / "model/a.safetensors", one_tensor("a", "1"));
    write_file(folder / "model/model.safetensors.index.json", content);
    return refusal(folder / "model");
  }

  TempFolder folder;
  fs::path file = folder / "model.safetensors";
};

TEST_F(Cli, LoadsAFileIntoAReadonlyNameAndSavesItAgain) {
  const std::string header = R"({"__metadata__":{"format":"pt"},"odd":)" + entry("U8", "[1]", 0, 1) +
                             R"(,"misaligned":)" + entry("F32", "[]", 1, 5) + R"(,"empty":)" +
                             entry("BF16", "[0,3]", 5, 5) + R"(,"packed":)" + entry("F4", "[1,4]", 5, 7) +
                             "}  ";
  write_file(file, safetensors(header, "abcdefg"));
  EXPECT_EQ(cli({"load", "model", folder.path()}).out,
            "loaded model: 4 tensors, 7 B, version 1\n  from " + file.native() + "\n");
  const Value model = bus.get("model");
  EXPECT_EQ(model.dict().begin()->first, Key("odd"));
  EXPECT_EQ(bytes_of(model.at("misaligned")), "bcde");
  EXPECT_TRUE(model.at("misaligned").tensor().storage().readonly());
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(model.at("misaligned").tensor().data<const float>()) % 64, 0);
  EXPECT_THAT(model.at("empty").tensor().shape(), ElementsAre(0, 3));
  EXPECT_THAT(model.at("packed").tensor().shape(), ElementsAre(1, 2));

  ASSERT_EQ(cli({"save", "model", file}).status, 0);
  const std::string saved = read_file(file);
  EXPECT_EQ(saved.size() % 8, 7);
  EXPECT_THAT(saved, ::testing::EndsWith("bcdeafg"));
  EXPECT_EQ(json::parse(saved.substr(8, saved.size() - 15)),
            json::parse(R"({"__metadata__":{"format":"pt"},"misaligned":)" + entry("F32", "[]", 0, 4) +
                        R"(,"empty":)" + entry("BF16", "[0,3]", 4, 4) + R"(,"odd":)" +
                        entry("U8", "[1]", 4, 5) + R"(,"packed":)" + entry("F4", "[1,4]", 5, 7) + "}"));
}

TEST_F(Cli, LoadsShardsThroughTheLinksOfACacheAndAnIndexSavedOnWindows) {
  write_file(folder / "blobs/1", one_tensor("a", "first"));
  write_file(folder / "model/model-00002-of-00002.safetensors", one_tensor("b", "second"));
  fs::create_symlink("../blobs/1", folder / "model/model-00001-of-00002.safetensors");
  EXPECT_THAT(refusal(folder / "model"), HasSubstr("no .safetensors.index.json"));
  write_file(folder / "model/model.safetensors.index.json",
             "\xef\xbb\xbf{\"weight_map\": {\r\n\"a\": \"model-00001-of-00002.safetensors\",\r\n"
             "\"b\": \"model-00002-of-00002.safetensors\"}}\r\n");
  EXPECT_EQ(cli({"load", "model", folder / "model"}).err, "");
  EXPECT_EQ(bytes_of(bus.get("model").at("a")), "first");
  EXPECT_EQ(bytes_of(bus.get("model").at("b")), "second");
}

TEST_F(Cli, NamesWhatIsWrongWithAFile) {
  const auto with = [&](const std::string& entries, const std::string& data) {
    return refusal_of_file(safetensors("{\"w\":" + entries + "}", data));
  };
  const std::string sound = one_tensor("w", "abcd");
  EXPECT_THAT(refusal(folder / "absent"), HasSubstr("No such file"));
  EXPECT_THAT(refusal(folder.path()), HasSubstr("has no .safetensors file"));
  EXPECT_THAT(refusal_of_file(""), HasSubstr("truncated"));
  EXPECT_THAT(refusal_of_file(sound.substr(0, 20)), HasSubstr("truncated: its header takes"));
  EXPECT_THAT(refusal_of_file(sound.substr(0, sound.size() - 1)),
              HasSubstr("tensor \"w\": the file is truncated"));
  EXPECT_THAT(refusal_of_file(sound + "x"), HasSubstr("last 1 bytes belong to no tensor"));
  EXPECT_THAT(refusal_of_file("PK\3\4 a pickle in a zip"), HasSubstr("not a safetensors file"));
  EXPECT_THAT(refusal_of_file("version 1 of a pointer\n"), HasSubstr("Git LFS pointer"));
  EXPECT_THAT(refusal_of_file(safetensors("{\"\xff\":1}", "")), HasSubstr("header is not JSON"));
  EXPECT_THAT(refusal_of_file(safetensors("{\"a\":\xe6\x8f\xdd}", "")), HasSubstr("header is not JSON"));
  EXPECT_THAT(refusal_of_file(safetensors(R"({"__metadata__":{"a":1}})", "")),
              HasSubstr("strings to strings"));
  EXPECT_THAT(with(std::string(100'000, '[') + std::string(100'000, ']'), ""), HasSubstr("no dtype"));
  EXPECT_THAT(with(entry("F6_E2M3", "[4]", 0, 3), "abc"), HasSubstr("\"F6_E2M3\" is not supported"));
  EXPECT_THAT(with(entry("F32", "[2]", 0, 4), "abcd"),
              HasSubstr("need 8 bytes, and its data_offsets give 4"));
  EXPECT_THAT(with(entry("U8", "[-4]", 0, 4), "abcd"), HasSubstr("shape is not a list of sizes"));
  EXPECT_THAT(with(entry("U8", "[4294967296,4294967296]", 0, 0), ""), HasSubstr("overflows"));
  EXPECT_THAT(with(entry("U8", "[2]", 2, 4), "abcd"), HasSubstr("gap before tensor \"w\""));
  EXPECT_THAT(with(entry("U8", "[3]", 0, 3) + ",\"v\":" + entry("U8", "[2]", 2, 4), "abcd"),
              HasSubstr("\"v\" overlaps"));
  EXPECT_THAT(refusal_of_file(one_tensor("w", std::string(33 * mib, 'x'))),
              HasSubstr("raise tensorbusd --quota"));
}

TEST_F(Cli, NamesWhatIsWrongWithAnIndex) {
  write_file(file, one_tensor("a", "secret"));
  const auto with = [&](const json& map) { return refusal_of_index(json{{"weight_map", map}}.dump()); };
  EXPECT_THAT(with({{"a", "../model.safetensors"}}), HasSubstr("points outside its folder"));
  EXPECT_THAT(with({{"a", file}}), HasSubstr("points outside its folder"));
  EXPECT_THAT(with({{"a", "a.safetensors"}, {"b", "b.safetensors"}}),
              HasSubstr("b.safetensors\": No such file"));
  EXPECT_THAT(with({{"a", "a.safetensors"}, {"b", "a.safetensors"}}), HasSubstr("lacks the tensor \"b\""));
  EXPECT_THAT(with({{"b", "a.safetensors"}}), HasSubstr("lacks the tensor \"b\""));
  EXPECT_THAT(with({{"a", 1}}), HasSubstr("names no file"));
  EXPECT_THAT(refusal_of_index("{}"), HasSubstr("has no weight_map"));
  EXPECT_THAT(refusal_of_index("{\"weight_map\": {"), HasSubstr("is not JSON"));
}

TEST_F(Cli, SavesViewsInRowMajorOrderUnderTheirPaths) {
  const Tensor matrix = counting(bus, 20 * mib).view({2, -1});
  bus.put("state", Dict{{"layers", List{Dict{{"weight", matrix.transpose(0, 1)}}}}});
  ASSERT_EQ(cli({"save", "state", file}).status, 0);
  const std::string saved = read_file(file);
  const json header = json::parse(saved.substr(8, saved.size() - 8 - 20 * mib));
  EXPECT_EQ(header.at("layers.0.weight").at("shape"), json({1310720, 2}));
  EXPECT_EQ(
      header.at("__metadata__").at("tensorbus.views"),
      R"({"storages":[{"bytes":20971520,"views":{"layers.0.weight":{"offset":0,"strides":[1,1310720]}}}],)"
      R"("version":1})");
  EXPECT_TRUE(saved.ends_with(bytes_of(matrix.transpose(0, 1))));
}

TEST_F(Cli, ANamesMetadataAndTagComeBackAsTheyWere) {
  for (const std::string metadata :
       {"", "free text", "{}", "[1]", R"({"a":1})", R"({"a":"b"})", R"({"tensorbus":"x"})", "\xff"}) {
    for (const std::optional<std::string>& tag :
         std::vector<std::optional<std::string>>{std::nullopt, "", "v1"}) {
      bus.put("state", Dict{{"w", counting(bus, 8)}}, {.metadata = metadata, .tag = tag});
      ASSERT_EQ(cli({"save", "state", file}).err, "");
      ASSERT_EQ(cli({"load", "loaded", file}).err, "");
      EXPECT_EQ(bus.get_versioned("loaded").metadata, metadata);
      EXPECT_EQ(bus.get_versioned("loaded").tag, tag);
    }
  }
}

TEST_F(Cli, AnyCompositeComesBackWithItsStoragesAndTheIdentityOfItsTensors) {
  const Tensor tensor = counting(bus, 16).with_flags({.requires_grad = true, .framework = Framework::torch});
  bus.put("state", Composite{"my.kind", Dict{{"first", tensor},
                                             {"again", tensor},
                                             {"equal", tensor.with_flags({})},
                                             {7, tensor.storage()}}});
  ASSERT_EQ(cli({"save", "state", file}).err, "");
  ASSERT_EQ(cli({"load", "loaded", file}).err, "");
  const Value loaded = bus.get("loaded");
  const Tensor& first = loaded.at("first").tensor();
  EXPECT_EQ(loaded.composite().tag, "my.kind");
  EXPECT_EQ(bytes_of(first), bytes_of(tensor));
  EXPECT_EQ(first.flags(), tensor.flags());
  EXPECT_EQ(loaded.at("again").tensor().identity(), first.identity());
  EXPECT_NE(loaded.at("equal").tensor().identity(), first.identity());
  EXPECT_EQ(loaded.at("equal").tensor().flags(), TensorFlags{});
  EXPECT_EQ(loaded.at(7).storage(), first.storage());
}

TEST_F(Cli, ASaveThatFailsLeavesTheOldFileAndNoOther) {
  write_file(file, "old");
  const auto refusal_to_save = [&](const Value& value) {
    bus.put("state", Dict{{"fine", counting(bus, mib)}, {"x", value}});
    const Outcome outcome = run({"prlimit", "--fsize=4096", program("tensorbus"), "save", "state", file});
    EXPECT_EQ(outcome.status, 1);
    EXPECT_EQ(read_file(file), "old");
    EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
    return outcome.err;
  };
  EXPECT_THAT(refusal_to_save(counting(bus, 8)), HasSubstr("File too large"));
  EXPECT_THAT(refusal_to_save(Dict{{1, counting(bus, 8)}, {"1", counting(bus, 8)}}),
              HasSubstr("two tensors as \"x.1\""));
  EXPECT_THAT(refusal_to_save(Bytes(50'000'000)), HasSubstr("Keep large bytes in a tensor"));
  EXPECT_THAT(refusal_to_save(bus.empty({1}, DType::int8, Device::meta())), HasSubstr("meta tensor"));
  EXPECT_THAT(refusal_to_save(bus.empty({1}, DType::complex128)), HasSubstr("has no complex128"));
  EXPECT_THAT(refusal_to_save(counting(bus, 8).with_flags({.negative = true})), HasSubstr("negative flag"));
}

TEST_F(Cli, ShowsProgressOnlyOnATerminal) {
  write_file(file, one_tensor("w", std::string(4 * mib, 'x')));
  EXPECT_EQ(cli({"load", "model", file}).err, "");
  std::array<int, 2> ends{};
  ASSERT_EQ(openpty(ends.data(), &ends[1], nullptr, nullptr, nullptr), 0);
  const base::Fd screen(ends[0]);
  {
    const base::Fd terminal(ends[1]);
    Process loader({program("tensorbus"), "load", "model", file},
                   {{STDOUT_FILENO, ends[1]}, {STDERR_FILENO, ends[1]}});
    EXPECT_EQ(loader.wait(), 0);
  }
  std::string shown;
  for (char letter = 0; read(screen.get(), &letter, 1) == 1;) shown += letter;
  EXPECT_THAT(shown, AllOf(HasSubstr(" 50% of 4 MiB"), HasSubstr("100%"), HasSubstr("\r\033[Kloaded model")));
}

TEST_F(Cli, ListsShowsAndRemoves) {
  const Tensor matrix = counting(bus, 48).view({2, 3});
  bus.put("model", Dict{{"weight", matrix},
                        {"tied", matrix.transpose(0, 1)},
                        {"plan", bus.empty({9}, DType::int8, Device::meta())}});
  bus.channel("jobs").send(matrix);
  EXPECT_EQ(cli({"ls"}).out,
            "NAME   VERSION  STORAGES  SIZE  ACCESS    EVICTABLE  LAST USED\n"
            "model  1        2         48 B  writable  no         in use\n\n"
            "NAME  KIND     DEPTH  SIZE  OPEN IN  BLOCKED BY\njobs  channel  1/64   48 B  nobody   nobody\n");
  EXPECT_EQ(json::parse(cli({"ls", "--kind=value", "--json"}).out),
            json::parse(R"([{"name":"model","kind":"value","version":1,"storages":2,"bytes":48,
                             "device_bytes":0,"readonly":false,"tag":null,"cache":null,
                             "evictable":false,"in_use":true,"idle_seconds":0}])"));

  const json storages = json::parse(cli({"show", "model", "--json"}).out).at("storages");
  const std::string this_process = "pid " + std::to_string(getpid()) + " \"process_tests\"";
  EXPECT_EQ(storages.at(0).at("id"), matrix.storage().id().value());
  EXPECT_EQ(storages.at(0).at("holders"), json({"name \"model\"", "channel \"jobs\"", this_process}));
  EXPECT_EQ(storages.at(0).at("views").at(1).at("strides"), json({1, 3}));
  EXPECT_EQ(storages.at(1).at("kind"), "meta");
  EXPECT_THAT(cli({"show", "model"}).out,
              HasSubstr("  tied    int64  shape [3, 2]  strides [1, 3]  offset 0\n"));

  const json stats = json::parse(cli({"--socket", broker.socket(), "stats", "--json"}).out);
  for (const auto& [key, number] : std::map<std::string, std::int64_t>{{"clients", 2},
                                                                       {"names", 1},
                                                                       {"storages", 2},
                                                                       {"live_bytes", 48},
                                                                       {"reserved_bytes", 2 * mib},
                                                                       {"quota_bytes", 32 * mib}}) {
    EXPECT_EQ(stats.at(key), number) << key;
  }
  EXPECT_THAT(cli({"stats"}).out, HasSubstr("quota     32 MiB\n"));

  EXPECT_EQ(cli({"rm", "model"}).status, 0);
  EXPECT_EQ(cli({"rm", "model"}).err,
            "tensorbus: there is no value, channel, topic or service named \"model\"\n");
  EXPECT_EQ(cli({"rm", "jobs"}).status, 0);
  EXPECT_EQ(cli({"ls", "--json"}).out, "[]\n");
  EXPECT_EQ(cli({}).status, 2);
}

TEST_F(Cli, NamesTheSubscriberThatBlocksATopicAndFreesItsPublishers) {
  bus.set_label("slow\033[2J");
  const Subscription quick = bus.subscribe("news", {1, Overflow::drop_oldest});
  Subscription slow = bus.subscribe("news", {1, Overflow::block});
  bus.publish("news", counting(bus, 64));
  const WaitingThread publisher(bus, [&] { bus.publish("news", 2); });
  const json topic = json::parse(cli({"show", "news", "--json"}).out);
  std::vector<std::tuple<std::string, bool, bool>> members;
  for (const json& member : topic.at("members")) {
    members.emplace_back(member.at("role"), member.at("blocks"), member.at("waits_for_room"));
    EXPECT_EQ(json({member.at("label"), member.at("pid"), member.at("uid")}),
              json({"slow\033[2J", getpid(), geteuid()}));
  }
  EXPECT_THAT(members,
              ElementsAre(std::tuple("subscriber", false, false), std::tuple("subscriber", true, false),
                          std::tuple("publisher", false, true)));
  EXPECT_EQ(topic.at("bytes"), 64);
  EXPECT_THAT(cli({"show", "news"}).out,
              AllOf(HasSubstr("blocks the senders"), HasSubstr("waits for room"), Not(HasSubstr("\033"))));
  EXPECT_THAT(cli({"ls"}).out, ::testing::ContainsRegex("topic +1/1 +64 B +pid [0-9]+ \"slow[^ ]*\" +pid"));

  EXPECT_EQ(cli({"rm", "news"}).status, 0);
  EXPECT_FAILS(slow.recv(), closed, "topic \"news\" was deleted");
  EXPECT_TRUE(storages_become(0));
}

TEST_F(Cli, ANameOfSeveralKindsIsAValueFirstAndThenNeedsItsKind) {
  bus.put("x", 1);
  bus.channel("x").send(1);
  Server server = bus.serve("x");
  const AnswerStream call = bus.service("x").stream(0);
  const Request request = server.recv();
  EXPECT_EQ(json::parse(cli({"show", "x", "--kind=service", "--json"}).out).at("members").at(0).at("in_hand"),
            1);
  EXPECT_EQ(cli({"rm", "x"}).status, 0);
  EXPECT_THAT(cli({"rm", "x"}).err, HasSubstr("both a channel and a service. Choose one with --kind"));
  EXPECT_EQ(cli({"rm", "x", "--kind=service"}).status, 0);
  EXPECT_THAT(cli({"rm", "x", "--kind=topic"}).err, HasSubstr("there is no topic named"));
  EXPECT_EQ(json::parse(cli({"show", "x", "--json"}).out).at("depth"), 1);
}

TEST_F(Cli, UsersTextStaysText) {
  // NOLINTNEXTLINE(misc-misleading-bidirectional): the override is what must not reach the terminal
  const std::string name = "模型\033[2J\n\xc2\x9b\xe2\x80\xae\"{}";
  bus.put(name, Dict{{name, counting(bus, 8)}});
  for (const auto& words :
       std::vector<std::vector<std::string>>{{"ls"}, {"show", name}, {"stats"}, {"rm", name + "x"}}) {
    const Outcome outcome = cli(words);
    EXPECT_THAT(outcome.out + outcome.err,
                AllOf(HasSubstr(R"("模型\x1b[2J\n\x9b\u202e\"{})"), Not(HasSubstr("\033"))));
  }
  EXPECT_EQ(json::parse(cli({"ls", "--json"}).out).at(0).at("name"), name);
}

}  // namespace
}  // namespace tensorbus::testing
