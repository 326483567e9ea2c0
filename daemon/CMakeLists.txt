add_library(tensorbus_core STATIC
  core/accounts.cpp
  core/bindings.cpp
  core/channels.cpp
  core/credit.cpp
  core/departures.cpp
  core/names.cpp
  core/queue.cpp
  core/registry.cpp
  core/segment.cpp
  core/segments.cpp
  core/storages.cpp
  core/tickets.cpp)
target_link_libraries(tensorbus_core PUBLIC tensorbus_proto)

add_messages(tensorbus_journal daemon/restart/journal)
target_link_libraries(tensorbus_journal PUBLIC tensorbus_messages)

add_library(tensorbus_server STATIC
  restart/handed_over.cpp
  restart/inheritance.cpp
  restart/journal.cpp
  restart/keeper.cpp
  restart/records.cpp
  restart/restorer.cpp
  restart/saver.cpp
  restart/store.cpp
  restart/succession.cpp
  server/clients.cpp
  server/complaints.cpp
  server/dispatch.cpp
  server/endings.cpp
  server/ghosts.cpp
  server/listener.cpp
  server/listing_handlers.cpp
  server/mailroom.cpp
  server/memory_handlers.cpp
  server/metrics.cpp
  server/peer_handlers.cpp
  server/reclaimer.cpp
  server/route_handlers.cpp
  server/server.cpp
  server/session.cpp)
target_link_libraries(tensorbus_server PUBLIC tensorbus_core tensorbus_journal spdlog::spdlog PRIVATE prometheus-cpp::pull)

add_executable(tensorbusd arguments.cpp background.cpp main.cpp socket_file.cpp)
target_compile_definitions(tensorbusd PRIVATE TENSORBUS_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensorbusd PRIVATE tensorbus_server CLI11::CLI11)
