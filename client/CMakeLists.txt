# Apart from the rest so that tests can link them, although the library hides them.
set(tested_alone src/api/ticket_text.cpp src/link/calls.cpp src/memory/arena.cpp src/memory/bulk_copy.cpp
  src/memory/free_ranges.cpp src/memory/gpu_arena.cpp src/memory/mapping.cpp src/memory/overlays.cpp
  src/memory/shared_work.cpp src/memory/storage_table.cpp src/routes/handles.cpp)
add_library(tensorbus_client_parts STATIC ${tested_alone})
target_include_directories(tensorbus_client_parts PUBLIC include)
target_link_libraries(tensorbus_client_parts PUBLIC tensorbus_proto)

add_library(tensorbus_files STATIC)
add_sources(tensorbus_files src/files)
target_include_directories(tensorbus_files PUBLIC include "${PROJECT_SOURCE_DIR}/proto/include")
target_link_libraries(tensorbus_files PUBLIC tensorbus_base nlohmann_json::nlohmann_json)

add_library(tensorbus_client SHARED)
add_sources(tensorbus_client src/api src/session src/lanes src/routes src/memory src/link src/codec src/value src/cuda src/meta
  EXCEPT ${tested_alone})
add_library(tensorbus::client ALIAS tensorbus_client)
set_target_properties(tensorbus_client PROPERTIES
  EXPORT_NAME client
  OUTPUT_NAME tensorbus
  SOVERSION 2
  LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
target_compile_features(tensorbus_client PUBLIC cxx_std_20)
target_compile_definitions(tensorbus_client PRIVATE TENSORBUS_LIB_TO_BIN="${tensorbus_lib_to_bin}")
target_compile_options(tensorbus_client PRIVATE -fno-semantic-interposition)
target_include_directories(tensorbus_client
  PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include;${PROJECT_SOURCE_DIR}/proto/include;${PROJECT_SOURCE_DIR}/base/include>")
target_include_directories(tensorbus_client SYSTEM PRIVATE "${DLPACK_INCLUDE_DIR}")
target_link_libraries(tensorbus_client PRIVATE tensorbus_files tensorbus_client_parts ${CMAKE_DL_LIBS})
# nodelete: its threads and its fork handlers must outlast a dlclose.
target_link_options(tensorbus_client PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map" LINKER:-z,nodelete)

add_executable(tensorbus_cli)
add_sources(tensorbus_cli cli)
set_target_properties(tensorbus_cli PROPERTIES OUTPUT_NAME tensorbus)
target_compile_definitions(tensorbus_cli PRIVATE TENSORBUS_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensorbus_cli PRIVATE tensorbus::client tensorbus_base nlohmann_json::nlohmann_json CLI11::CLI11)
