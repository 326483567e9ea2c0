// `make demo`: a broker of its own, a producer that gets killed, and two workers that carry on.
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <iostream>
#include <numeric>
#include <thread>

#include <tensorbus/tensorbus.h>

namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using tensorbus::Bus;
using tensorbus::DType;
using tensorbus::Tensor;
using tensorbus::Value;

constexpr auto patience = 30s;

void say(const std::string& who, const std::string& what) {
  std::cout << who << std::string(10 - who.size(), ' ') << what << std::endl;
}

void show(const std::string& who, bool holds, const std::string& claim) {
  if (!holds) throw std::runtime_error("it is not so that " + claim);
  say(who, claim);
}

// A child process, which is killed if it is still running when this goes.
class Process {
 public:
  explicit Process(const std::function<void()>& body) : pid_(fork()) {
    if (pid_ < 0) throw std::runtime_error("cannot fork");
    if (pid_ > 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      body();
    } catch (const std::exception& failure) {
      std::cerr << "demo: " << failure.what() << '\n';
      _exit(EXIT_FAILURE);
    }
    _exit(EXIT_SUCCESS);
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() { kill(); }

  void kill() {
    if (pid_ > 0) ::kill(pid_, SIGKILL);
    succeeded();
  }

  bool succeeded() {
    int status = -1;
    if (pid_ > 0) waitpid(std::exchange(pid_, 0), &status, 0);
    return status == 0;
  }

 private:
  pid_t pid_;
};

Bus connect_when_ready(const fs::path& socket) {
  for (const auto deadline = std::chrono::steady_clock::now() + patience;;
       std::this_thread::sleep_for(10ms)) {
    try {
      return tensorbus::connect(socket);
    } catch (const tensorbus::Error&) {
      if (std::chrono::steady_clock::now() > deadline) throw;
    }
  }
}

void produce(Bus bus) {
  const Tensor matrix = bus.empty({4096, 4096}, DType::float32);
  std::iota(matrix.data<float>(), matrix.data<float>() + matrix.numel(), 0.0F);
  const Tensor plan = bus.empty({1 << 20, 1 << 18}, DType::float32, tensorbus::Device::meta());
  tensorbus::Channel jobs = bus.channel("jobs");
  jobs.send(tensorbus::Dict{
      {"matrix", matrix}, {"view", matrix.select(0, 1)}, {"plan", plan}, {"part", plan.select(0, 7)}});
  jobs.send(tensorbus::Dict{{"matrix", matrix},
                            {"view", matrix.transpose(0, 1).select(0, 0)},
                            {"plan", plan},
                            {"part", plan.slice(1, 0, std::nullopt, 2)}});
  say("producer", "sent views of a 64 MiB cpu matrix and of a 1 TiB meta tensor, which takes no memory");
  bus.put("sent", true);
  pause();
}

// Returns the job.
Value take_job(Bus& bus, const std::string& who) {
  Value job = bus.channel("jobs").recv(patience);
  const tensorbus::Storage matrix = job.at("matrix").tensor().storage();
  const tensorbus::Storage plan = job.at("plan").tensor().storage();
  show(who, job.at("view").tensor().storage() == matrix,
       "its cpu views share storage  " + matrix.id().value_or(""));
  show(who, job.at("part").tensor().storage() == plan,
       "its meta views share storage " + plan.id().value_or(""));
  return job;
}

void write_through_row(Bus bus) {
  bus.get("go", patience);
  const Value job = take_job(bus, "worker 1");
  job.at("view").tensor().data<float>()[0] = -1;
  say("worker 1", "wrote -1 through its view of row 1");
  bus.put("written", true);
}

void read_through_column(Bus bus) {
  bus.get("written", patience);
  const Value job = take_job(bus, "worker 2");
  const Tensor& column = job.at("view").tensor();
  show("worker 2", *column.select(0, 1).data<float>() == -1, "reads that -1 through its view of column 0");
  show("worker 2", *column.select(0, -1).data<float>() == 4095 * 4096, "reads what the producer wrote, too");
}

std::string describe(const tensorbus::Stats& stats) {
  return std::to_string(stats.storages) + " storages, " + std::to_string(stats.reserved_bytes >> 20) +
         " MiB in use";
}

void run(const fs::path& socket) {
  const Process broker([&] {
    execl(TENSORBUSD, "tensorbusd", "--socket", socket.c_str(), "--quota=256MiB", "--log-level=warning",
          nullptr);
    throw std::runtime_error("cannot start " TENSORBUSD);
  });
  Process producer([&] { produce(connect_when_ready(socket)); });
  Process writer([&] { write_through_row(connect_when_ready(socket)); });
  Process reader([&] { read_through_column(connect_when_ready(socket)); });

  Bus bus = connect_when_ready(socket);
  bus.get("sent", patience);
  producer.kill();
  say("demo", "killed the producer with SIGKILL, before anyone had received");
  say("broker", describe(bus.stats()));
  bus.put("go", true);

  show("demo", writer.succeeded() && reader.succeeded(), "both workers have exited");
  const tensorbus::Stats after = bus.stats();
  show("broker", after.storages == 0 && after.reserved_bytes == 0,
       describe(after) + ": the memory came back");
}

}  // namespace

int main() {
  std::string folder = "/tmp/tensorbus-demo-XXXXXX";
  int status = EXIT_SUCCESS;
  try {
    if (mkdtemp(folder.data()) == nullptr) throw std::runtime_error("cannot make a folder in /tmp");
    run(fs::path(folder) / "bus.sock");
  } catch (const std::exception& failure) {
    std::cerr << "demo: " << failure.what() << '\n';
    status = EXIT_FAILURE;
  }
  std::error_code ignored;
  fs::remove_all(folder, ignored);
  return status;
}
