#pragma once

#include <cstdint>
#include <mutex>

// A connection's one mutex, with annotations that Clang's -Wthread-safety checks.
#ifdef __clang__
#define TENSORBUS_LOCKING(annotation) __attribute__((annotation))
#else
#define TENSORBUS_LOCKING(annotation)
#endif
#define GUARDED_BY(lock) TENSORBUS_LOCKING(guarded_by(lock))
#define REQUIRES(lock) TENSORBUS_LOCKING(requires_capability(lock))
#define EXCLUDES(lock) TENSORBUS_LOCKING(locks_excluded(lock))
#define ACQUIRE(...) TENSORBUS_LOCKING(acquire_capability(__VA_ARGS__))
#define RELEASE(...) TENSORBUS_LOCKING(release_capability(__VA_ARGS__))
#define SCOPED_LOCK TENSORBUS_LOCKING(scoped_lockable)
#define UNCHECKED_LOCKING TENSORBUS_LOCKING(no_thread_safety_analysis)

namespace tensorbus::detail {

// In annotations, this stands for the mutex of the connection at hand. Clang cannot tell that the parts of a
// connection refer to one mutex, and no thread has the mutexes of two connections, except in a fork.
struct TENSORBUS_LOCKING(capability("mutex")) ConnectionLock {};
inline ConnectionLock connection_lock;

class ConnectionMutex {
 public:
  void lock() {
    mutex_.lock();
    ++held_by_this_thread();
    ++turn_;
  }
  void unlock() {
    --held_by_this_thread();
    mutex_.unlock();
  }

  // For its holder. It is above 0, and differs each time that the mutex is taken.
  [[nodiscard]] std::uint64_t turn() const { return turn_; }
  static bool is_any_held_by_this_thread() { return held_by_this_thread() > 0; }

 private:
  static int& held_by_this_thread() {
    thread_local int count = 0;
    return count;
  }

  std::mutex mutex_;
  std::uint64_t turn_ = 0;
};

class SCOPED_LOCK Lock {
 public:
  explicit Lock(ConnectionMutex& mutex) ACQUIRE(connection_lock) : held_(mutex) {}
  ~Lock() RELEASE() {}  // NOLINT(modernize-use-equals-default): the annotation needs a body.

 private:
  std::lock_guard<ConnectionMutex> held_;
};

// Releases the lock for a scope.
class SCOPED_LOCK Unlocked {
 public:
  explicit Unlocked(ConnectionMutex& mutex) RELEASE(connection_lock) : mutex_(mutex) { mutex_.unlock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() RELEASE() { mutex_.lock(); }

 private:
  ConnectionMutex& mutex_;
};

}  // namespace tensorbus::detail
