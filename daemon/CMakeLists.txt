add_messages(tensorbus_records daemon/journal/records)
target_link_libraries(tensorbus_records PUBLIC tensorbus_messages)

add_messages(tensorbus_version1 daemon/journal/version1)
target_link_libraries(tensorbus_version1 PUBLIC tensorbus_messages)

add_library(tensorbus_core STATIC)
add_sources(tensorbus_core core)
target_link_libraries(tensorbus_core PUBLIC tensorbus_proto)

add_library(tensorbus_server STATIC)
add_sources(tensorbus_server server journal store)
target_link_libraries(tensorbus_server PUBLIC tensorbus_core tensorbus_records ${TENSORBUS_SPDLOG} PRIVATE tensorbus_version1 prometheus-cpp::pull)

add_executable(tensorbusd)
add_sources(tensorbusd .)
target_compile_definitions(tensorbusd PRIVATE TENSORBUS_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensorbusd PRIVATE tensorbus_server CLI11::CLI11)
