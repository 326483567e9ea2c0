#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tensorbus/channel.h>
#include <tensorbus/files.h>
#include <tensorbus/listings.h>
#include <tensorbus/options.h>
#include <tensorbus/service.h>
#include <tensorbus/value.h>

namespace tensorbus {

namespace detail {
struct BusState;
}

struct Versioned {
  std::uint64_t version = 0;
  Value value;
  std::string metadata;
  std::optional<std::string> tag{};  ///< That it was put or made under.
};

/// A ticket that stands for nothing yet, and holds nothing. It can be issued once.
class ReservedTicket {
 public:
  ReservedTicket(ReservedTicket&& other) noexcept : text_(std::exchange(other.text_, {})) {}

  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  friend class Bus;
  explicit ReservedTicket(std::string text) : text_(std::move(text)) {}

  std::string text_;
};

/// A handle to a broker. Copies are one handle. All of a process's handles to one broker share a connection.
///
/// Thread-safe, and one thread's wait holds up no other's call. A forked child may go on using it.
/// Every call can throw broker_lost, and closed after close(). Tensors stay valid through both.
/// A crash of the broker is only a pause. A Bus never changes to another broker.
/// A call that takes a value can throw out_of_memory for a copy, and invalid_argument past a limit.
///
/// A call that brings a value throws unavailable, and consumes nothing, if this process cannot use the
/// value's GPU. It throws owner_gone if the value borrows from a process that has gone.
class TENSORBUS_API Bus {
 public:
  /// The absolute path at which the broker was reached. To reach it again, give connect() its id too.
  [[nodiscard]] const std::filesystem::path& socket_path() const;
  /// The same in all clients of one broker, through its crashes and upgrades, and in no other's on any host.
  [[nodiscard]] std::uint64_t broker_id() const;

  /// A row-major tensor in a new storage, whose bytes may be anything.
  /// Throws out_of_memory, with the largest holders in the message, if the broker's quota is used up,
  /// and unavailable if there is no such GPU.
  Tensor empty(Dims shape, DType dtype, Device device = Device::cpu());
  Tensor zeros(Dims shape, DType dtype, Device device = Device::cpu());
  /// A new tensor with a copy of the row-major elements at `data`, which is host memory.
  Tensor copy_from(const void* data, Dims shape, DType dtype, Device device = Device::cpu());
  /// New readonly cpu storages of these sizes, which are written where they lie, so that no copy is needed.
  /// `fill` gets a private uint8 tensor of zeros for each, which a forked child must not use. One that it
  /// keeps stays valid memory, but is cut off from the storage. It may call the Bus.
  std::vector<Storage> make_readonly(const std::vector<std::uint64_t>& sizes,
                                     const std::function<void(const std::vector<Tensor>&)>& fill);
  /// A row-major tensor on the bus over memory from cudaMalloc, with no copy. Receivers can reach the whole
  /// allocation, and only while this process lives.
  ///
  /// `owner` must keep the memory from being freed or reused. It is dropped, on a thread of the library, once
  /// no process holds the storage. While this process has a view of an earlier loan of the same bytes, this
  /// is that storage, with its owner. Throws unavailable for any other kind of memory.
  Tensor borrow(void* data, Dims shape, DType dtype, std::shared_ptr<const void> owner);
  /// The same structure with every tensor on this bus. Views of one storage stay views of one storage.
  Value share(const Value& value, Copy copy = Copy::if_needed, Stream stream = {});
  /// As share(), with the snapshot that a readonly put() takes. Putting the result then copies nothing.
  Value seal(const Value& value, const SealOptions& options = {});
  /// The same structure, with each meta storage replaced by the real one that it is bound to. One that is not
  /// bound yet is bound to zeros on `device`, or else on the device that its views stand for, or else on the
  /// cpu. A binding lasts as long as its meta storage, and every process gets the same.
  ///
  /// It binds all or none. Throws out_of_memory, and invalid_argument if a storage is bound on another device
  /// or has outgrown its binding. It may wait a few seconds for another caller that is allocating.
  Value materialize(const Value& value, std::optional<Device> device = std::nullopt);

  /// Keeps the value under `name`, replacing any other at one stroke, and returns its version.
  /// Versions only increase, across deletion too. Readers of the old version keep it.
  std::uint64_t put(std::string_view name, const Value& value, const PutOptions& options = {});
  /// Waits up to `timeout` for the name to appear, and then throws not_found.
  Value get(std::string_view name, Timeout timeout = no_wait);
  /// As get(), but waits for a version above `newer_than`. Throws timeout if there is only an older one.
  Versioned get_versioned(std::string_view name, std::uint64_t newer_than = 0, Timeout timeout = no_wait);
  /// As get_versioned(), for looking at a value's structure. It needs no GPU and no living lender: a cuda
  /// storage is opened only when its bytes are asked for.
  Versioned inspect(std::string_view name);
  /// Of all callers in all processes, one runs `make` and puts its result, and all return that value.
  /// If `make` throws, or its process dies, the caller that has waited longest takes over.
  Value get_or_create(std::string_view name, const std::function<Value()>& make,
                      const CreateOptions& options = {});
  /// The same, with the version. `make` may change how its result is put, but for the tag.
  Versioned get_or_create_versioned(std::string_view name, const std::function<Value(PutOptions&)>& make,
                                    const CreateOptions& options = {});
  /// Throws not_found.
  void delete_name(std::string_view name);
  /// In order of name.
  std::vector<NameInfo> names();
  /// Takes no hold. An evicted name has the version 0, and still its tag and its cache.
  std::optional<NameInfo> describe(std::string_view name);

  /// Writes the name to a safetensors file, as write_file() does. Throws not_found.
  FileReport save(std::string_view name, const std::filesystem::path& file,
                  const OnProgress& on_progress = {});
  /// Puts what a WeightsFile has under a readonly name.
  FileReport load(std::string_view name, const std::filesystem::path& source,
                  const LoadOptions& options = {});
  FileReport load(std::string_view name, const WeightsFile& source, const LoadOptions& options = {});

  /// Opens the channel, and makes it if it is new, with a capacity of 64 unless one is given.
  /// Throws invalid_argument if it exists with another capacity than the one given.
  Channel channel(std::string_view name, std::optional<std::size_t> capacity = std::nullopt);
  /// Throws unavailable if it is to be owned, and has an owner.
  Channel channel(std::string_view name, const ChannelOptions& options);
  /// As channel(), in place of another process's handle that had this Channel::serial(). If the channel has
  /// ended since then, this handle finds that end, where channel() might make a new one and wait for ever.
  Channel rejoin(std::string_view name, std::size_t capacity, std::uint64_t serial);
  /// Drops the channel's values, and its handles get closed. Throws not_found.
  void delete_channel(std::string_view name);

  /// Makes this handle one of the service's workers. With a capacity, that many requests may wait in it from
  /// now on.
  Server serve(std::string_view name, std::optional<std::size_t> capacity = std::nullopt);
  /// The service need have no worker yet.
  Service service(std::string_view name);

  /// The subscription gets what is published from now on.
  Subscription subscribe(std::string_view topic, const SubscribeOptions& options);
  /// Gives the value to every subscriber, as Channel::send() does to one. It waits only for a full
  /// subscriber that asked for Overflow::block.
  void publish(std::string_view topic, const Value& value, const SendOptions& options = {});

  /// A URL-safe, unguessable string that stands for the value at this broker.
  std::string ticket(const Value& value, const TicketOptions& options = {});
  /// For a message that must name a ticket before its value is complete. It does not ask the broker.
  [[nodiscard]] ReservedTicket reserve_ticket() const;
  /// Makes the ticket stand for the value. As Channel::send(), it returns once the kernel has the value.
  void issue(ReservedTicket ticket, const Value& value, const TicketOptions& options = {});
  /// Throws not_found if the ticket is used up, cancelled, expired or another broker's.
  Value redeem(std::string_view ticket);
  /// A number for TicketOptions::pipe, which stands for the pipe of this descriptor in all the broker's
  /// clients. It may be one end of a socketpair(). Throws Error if the broker cannot watch it, as when it
  /// runs as another user.
  std::uint64_t watch_pipe(int descriptor);
  /// False if the ticket had ended already.
  bool cancel(std::string_view ticket);

  /// What listings and errors call this process at this broker. It is cut to 64 bytes.
  void set_label(std::string_view label);
  /// The channels, topics and services of this name, or all of them, with their sizes and members.
  std::vector<RouteInfo> routes(std::optional<std::string_view> name = std::nullopt);
  /// Drops its values. A channel's handles and a topic's subscriptions get closed. So do a service's handles,
  /// and its calls get remote_error. Throws not_found.
  void delete_route(RouteKind kind, std::string_view name);
  Stats stats();
  Activity activity();
  /// For each storage, descriptions of its holders other than this process.
  std::vector<std::vector<std::string>> holders(const std::vector<Storage>& storages);

  /// Ends this handle, its waits, and the handles that it opened. It ends no tensor.
  void close();

 private:
  friend struct detail::BusState;
  explicit Bus(std::shared_ptr<detail::BusState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::BusState> state_;
};

/// Connects to $TENSORBUS_SOCKET, or else to this user's default broker, which it starts if need be.
/// Throws broker_lost or permission_denied.
TENSORBUS_API Bus connect();
/// Never starts a broker.
TENSORBUS_API Bus connect(const std::filesystem::path& socket);
/// Reaches the broker that has this Bus::broker_id(), or throws broker_lost. It uses the socket only if this
/// process has no connection to that broker.
TENSORBUS_API Bus connect(const std::filesystem::path& socket, std::uint64_t broker_id);
/// The label of this process's later connections, in place of its program's name.
TENSORBUS_API void set_default_label(std::string_view label);
/// A new handle to the broker at which the storage has its id, or nothing if it has none. It asks no broker.
TENSORBUS_API std::optional<Bus> bus_of(const Storage& storage);

}  // namespace tensorbus
