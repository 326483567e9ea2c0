#pragma once

#include <chrono>
#include <functional>

// One thread in a process that uses CUDA makes the driver calls that can take long, so that dropping a tensor
// never waits for a GPU, and no such call is made under a connection's lock. Jobs must not throw.
namespace tensorbus::cuda {

using Job = std::function<void()>;

void start_finisher();

// Where CUDA has not been started, these two run the job at once.
void in_background(Job job);
// Runs the job once all work that this process has queued by now, on any stream of any GPU, is done.
void after_device_work(Job job);

// Waits for the jobs that have been posted by now, for so long at most.
void await_jobs(std::chrono::milliseconds patience);

}  // namespace tensorbus::cuda
