// Attaches to a model that `tensorbus load` has put on the bus, and compares every tensor with the file.
// Start several at once, and they add up how much memory they use between them.
//
//   tensorbus load gpt2 model.safetensors
//   for rank in 0 1 2 3; do model_worker gpt2 model.safetensors $rank 4 & done; wait
#include <algorithm>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <sstream>

#include <tensorbus/tensorbus.h>
#include <nlohmann/json.hpp>

namespace {

using namespace std::chrono_literals;

constexpr auto patience = 120s;
constexpr double mebibyte = 1 << 20;

// Through a small buffer, so that the file takes none of this process's memory.
bool continues_with(std::istream& file, const tensorbus::Tensor& tensor) {
  std::string buffer(1 << 16, '\0');
  std::string_view rest(static_cast<const char*>(tensor.data<const void>()), tensor.size_bytes());
  while (!rest.empty()) {
    buffer.resize(std::min(buffer.size(), rest.size()));
    if (!file.read(buffer.data(), std::ssize(buffer)) || !rest.starts_with(buffer)) return false;
    rest.remove_prefix(buffer.size());
  }
  return true;
}

// Returns the bytes compared.
std::uint64_t compare(const tensorbus::Dict& model, const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::uint64_t header_bytes = 0;
  if (!file.read(reinterpret_cast<char*>(&header_bytes), sizeof header_bytes)) {
    throw std::runtime_error("cannot read " + path);
  }
  nlohmann::json header;
  file >> header;
  header.erase("__metadata__");
  if (header.size() != model.size()) throw std::runtime_error("the file has another number of tensors");

  std::uint64_t total = 0;
  for (const auto& [name, entry] : header.items()) {
    const tensorbus::Tensor& tensor = model.at(name).tensor();
    const std::uint64_t begin = entry.at("data_offsets").at(0);
    const std::uint64_t end = entry.at("data_offsets").at(1);
    file.seekg(static_cast<std::streamoff>(sizeof header_bytes + header_bytes + begin));
    if (entry.at("shape") != tensor.shape() || end - begin != tensor.size_bytes() ||
        !continues_with(file, tensor)) {
      throw std::runtime_error("tensor " + nlohmann::json(name).dump() + " differs from the file");
    }
    total += end - begin;
  }
  return total;
}

// This process's share of all its memory: a page that four processes map counts a quarter for each.
double pss_mebibytes() {
  std::ifstream summary("/proc/self/smaps_rollup");
  double kibibytes = 0;
  for (std::string word; summary >> word;) {
    if (word == "Pss:") summary >> kibibytes;
  }
  return kibibytes / 1024;
}

// Each worker gives a number, and all return with the sum once all have given theirs.
double all_reduce(tensorbus::Bus& bus, const std::string& name, double number, int rank, int workers) {
  const auto inbox = [&](int owner) { return bus.channel(name + "/worker-" + std::to_string(owner)); };
  if (rank != 0) {
    inbox(0).send(number);
    return inbox(rank).recv(patience).real();
  }
  for (int other = 1; other < workers; ++other) number += inbox(0).recv(patience).real();
  for (int other = 1; other < workers; ++other) inbox(other).send(number);
  return number;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3 && argc != 5) throw std::runtime_error("usage: model_worker NAME FILE [RANK WORKERS]");
  const std::string name = argv[1];
  const int rank = argc == 5 ? std::stoi(argv[3]) : 0;
  const int workers = argc == 5 ? std::stoi(argv[4]) : 1;

  const auto start = std::chrono::steady_clock::now();
  tensorbus::Bus bus = tensorbus::connect();
  const tensorbus::Value model = bus.get(name);
  const std::chrono::duration<double, std::milli> attach_time = std::chrono::steady_clock::now() - start;
  const double size = static_cast<double>(compare(model.dict(), argv[2])) / mebibyte;

  all_reduce(bus, name, 0, rank, workers);  // Everyone has touched every page.
  const double own = pss_mebibytes();
  const double sum = all_reduce(bus, name, own, rank, workers);

  std::ostringstream report;
  report << std::fixed << std::setprecision(1) << "worker " << rank << ": attached in " << attach_time.count()
         << " ms, all " << model.dict().size() << " tensors equal the file's, PSS " << own << " MiB\n";
  if (rank == 0) {
    report << workers << " workers: PSS " << sum << " MiB in all, for a model of " << size
           << " MiB: " << std::setprecision(2) << sum / size << " copies\n";
  }
  std::cout << report.str();
} catch (const std::exception& failure) {
  std::cerr << "model_worker: " << failure.what() << '\n';
  return 1;
}
