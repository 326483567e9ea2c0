#include "client/src/memory/bulk_copy.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <cstring>

#include "client/src/memory/shared_work.h"
#include "proto/limits.h"

namespace tensorbus::detail {
namespace {

// A smaller copy stays in the cache, where its receiver finds it.
constexpr std::size_t least_bulk_bytes = 16 << 20;
constexpr std::size_t chunk_bytes = 2 << 20;

#ifdef __x86_64__
// An ordinary store first reads the line that it replaces. Returns how many bytes it has copied.
[[gnu::target("avx2")]] std::size_t stream_lines(std::byte* target, std::span<const std::byte> source) {
  constexpr std::size_t line_bytes = 64;
  const std::size_t bytes = proto::round_down(source.size(), line_bytes);
  auto* to = reinterpret_cast<__m256i*>(target);
  const auto* from = reinterpret_cast<const __m256i*>(source.data());
  for (std::size_t left = bytes; left > 0; left -= line_bytes, to += 2, from += 2) {
    _mm256_stream_si256(to, _mm256_loadu_si256(from));
    _mm256_stream_si256(to + 1, _mm256_loadu_si256(from + 1));
  }
  _mm_sfence();
  return bytes;
}
#endif

void copy_past_cache(std::byte* target, std::span<const std::byte> source) {
  std::size_t streamed = 0;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && reinterpret_cast<std::uintptr_t>(target) % sizeof(__m256i) == 0)
    streamed = stream_lines(target, source);
#endif
  std::memcpy(target + streamed, source.data() + streamed, source.size() - streamed);
}

}  // namespace

void bulk_copy(std::byte* target, std::span<const std::byte> source) {
  if (source.size() < least_bulk_bytes) {
    std::memcpy(target, source.data(), source.size());
    return;
  }
  share_work(proto::round_up(source.size(), chunk_bytes) / chunk_bytes, [&](std::size_t chunk) {
    const std::size_t start = chunk * chunk_bytes;
    copy_past_cache(target + start, source.subspan(start, std::min(chunk_bytes, source.size() - start)));
  });
}

}  // namespace tensorbus::detail
