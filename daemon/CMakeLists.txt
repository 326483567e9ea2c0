add_library(tensorbus_core STATIC
  core/bindings.cpp
  core/channels.cpp
  core/names.cpp
  core/queue.cpp
  core/registry.cpp
  core/segment.cpp
  core/segments.cpp
  core/storages.cpp
  core/tickets.cpp)
target_link_libraries(tensorbus_core PUBLIC tensorbus_proto)

add_library(tensorbus_server STATIC
  background.cpp
  memory_limits.cpp
  server/dispatch.cpp
  server/listener.cpp
  server/listing_handlers.cpp
  server/mailroom.cpp
  server/memory_handlers.cpp
  server/peer_handlers.cpp
  server/reclaimer.cpp
  server/route_handlers.cpp
  server/server.cpp
  server/session.cpp)
target_link_libraries(tensorbus_server PUBLIC tensorbus_core spdlog::spdlog)

add_executable(tensorbusd main.cpp)
target_compile_definitions(tensorbusd PRIVATE TENSORBUS_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensorbusd PRIVATE tensorbus_server CLI11::CLI11)
