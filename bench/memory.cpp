// Copying in and attaching, against what plain memory and a plain memfd cost.
#include <fcntl.h>
#include <sys/mman.h>

#include <cstring>
#include <span>

#include "base/errors.h"
#include "bench/measure.h"
#include "tests/support/broker.h"
#include "tests/support/child.h"

namespace tensorbus::bench {
namespace {

using testing::Child;
using testing::Link;

constexpr std::int64_t copy_bytes = 64 << 20;
constexpr std::int64_t model_bytes = 1 << 30;
constexpr std::int64_t page = 4096;

// Every byte is 1.
void touch_each_page(const void* data, std::int64_t bytes) {
  std::int64_t sum = 0;
  for (std::int64_t at = 0; at < bytes; at += page) sum += static_cast<const std::uint8_t*>(data)[at];
  if (sum != bytes / page) throw std::runtime_error("a page is wrong");
}

void* map(const base::Fd& file, std::int64_t bytes, int protection) {
  void* data = mmap(nullptr, static_cast<std::size_t>(bytes), protection, MAP_SHARED, file.get(), 0);
  if (data == MAP_FAILED) throw base::system_failure("map a memfd");
  return data;
}

base::Fd make_memfd(std::int64_t bytes) {
  base::Fd file(memfd_create("plain", MFD_CLOEXEC));
  if (ftruncate(file.get(), bytes) != 0) throw base::system_failure("make a memfd");
  return file;
}

// A turn in which a new process takes one sample.
std::function<Samples()> in_new_process(Child::Body body, std::string argument = "") {
  return [body, argument = std::move(argument)] {
    Child child = Child::spawn(body);
    child.say(argument);
    const Duration time(child.hear_number());
    child.wait();
    return Samples{time};
  };
}

void touch_and_answer(Link& /*parent*/) {
  Bus bus = connect();
  Channel copies = bus.channel("copies");
  Channel answers = bus.channel("answers");
  while (true) {
    touch_each_page(copies.recv().tensor().data<const void>(), copy_bytes);
    answers.send(true);
  }
}

class Copier {
 public:
  void copy_in() {
    copies_.send(wrap(source_.data(), {copy_bytes}, DType::uint8));
    answers_.recv();
  }

  [[nodiscard]] const std::vector<std::uint8_t>& source() const { return source_; }

 private:
  std::vector<std::uint8_t> source_ = std::vector<std::uint8_t>(copy_bytes, 1);
  Channel copies_ = connect().channel("copies");
  Channel answers_ = connect().channel("answers");
};

void copy_in_once(Link& parent) {
  parent.hear();
  Copier copier;
  parent.say(time_of([&] { copier.copy_in(); }).count());
}

void fill_fresh_memfd(Link& parent) {
  parent.hear();
  const std::vector<std::uint8_t> source(copy_bytes, 1);
  parent.say(time_of([&] {
               std::memcpy(map(make_memfd(copy_bytes), copy_bytes, PROT_READ | PROT_WRITE), source.data(),
                           copy_bytes);
             }).count());
}

void attach_by_name(Link& parent) {
  const std::string name = parent.hear();
  Value model;
  parent.say(time_of([&] {
               model = connect().get(name);
               touch_each_page(model.tensor().data<const void>(), model_bytes);
             }).count());
}

void map_plain_memfd(Link& parent) {
  const base::Fd file(open(parent.hear().c_str(), O_RDWR | O_CLOEXEC));
  parent.say(time_of([&] { touch_each_page(map(file, model_bytes, PROT_READ), model_bytes); }).count());
}

}  // namespace

void copies() {
  const testing::Broker broker;
  broker.make_current();
  const Child receiver = Child::spawn(touch_and_answer);
  Copier copier;
  std::vector<std::uint8_t> target(copy_bytes);
  Contender warm{"Warm memcpy of 64 MiB",
                 repeat(5, [&] { std::memcpy(target.data(), copier.source().data(), copy_bytes); })};
  Contender steady{"Copy in 64 MiB, send, receiver touches each page", repeat(5, [&] { copier.copy_in(); })};
  interleave({&warm, &steady}, 40);
  touch_each_page(target.data(), copy_bytes);
  print_baseline(warm);
  print_row(steady, warm, 0.6);

  Contender fresh{"Fill a plain fresh memfd with 64 MiB", in_new_process(fill_fresh_memfd)};
  Contender first{"The same copy, send and touch, a process's first", in_new_process(copy_in_once)};
  interleave({&fresh, &first}, 25);
  print_baseline(fresh);
  print_row(first, fresh, 1);
}

void attaching() {
  const testing::Broker broker;
  broker.make_current();
  const base::Fd file = make_memfd(model_bytes);
  void* data = std::memset(map(file, model_bytes, PROT_READ | PROT_WRITE), 1, model_bytes);
  Bus bus = broker.connect();
  bus.put("writable", wrap(data, {model_bytes}, DType::uint8));
  bus.put("readonly", wrap(data, {model_bytes}, DType::uint8), {.readonly = true});
  munmap(data, model_bytes);

  Contender plain{"New process: mmap a 1 GiB memfd, touch each page",
                  in_new_process(map_plain_memfd, fmt::format("/proc/{}/fd/{}", getpid(), file.get()))};
  Contender writable{"New process: connect, get a 1 GiB name, touch each page",
                     in_new_process(attach_by_name, "writable")};
  Contender readonly{"The same with a readonly name", in_new_process(attach_by_name, "readonly")};
  interleave({&plain, &writable, &readonly}, 25);
  print_baseline(plain);
  print_row(writable, plain, 0.2);
  print_row(readonly, plain, 0.2);
}

}  // namespace tensorbus::bench
