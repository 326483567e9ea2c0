#pragma once

#include <cstddef>
#include <functional>

namespace tensorbus::detail {

// Calls `work` for each chunk, of about 2 MiB, on several threads while cores are free. The threads end with
// the call, so a fork never meets one at work for it. Only the calling thread tells `on_progress` how many
// are done. Both may throw.
void share_work(std::size_t chunks, const std::function<void(std::size_t chunk)>& work,
                const std::function<void(std::size_t done)>& on_progress = {});

}  // namespace tensorbus::detail
