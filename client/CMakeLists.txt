# Apart from the rest so that tests can link them, although the library hides them.
add_library(tensorbus_allocator STATIC src/arena.cpp src/cuda/arena.cpp src/free_ranges.cpp src/mapping.cpp
  src/overlays.cpp src/ticket_text.cpp)
target_link_libraries(tensorbus_allocator PUBLIC tensorbus_proto)

add_library(tensorbus_client SHARED
  src/allocation.cpp
  src/arrival.cpp
  src/bus.cpp
  src/channels.cpp
  src/connect.cpp
  src/connection.cpp
  src/connection_fork.cpp
  src/connection_rejoin.cpp
  src/connection_state.cpp
  src/connections.cpp
  src/copies.cpp
  src/cuda/allocation.cpp
  src/cuda/borrow.cpp
  src/cuda/driver.cpp
  src/cuda/finisher.cpp
  src/cuda/gpu.cpp
  src/cuda/lender.cpp
  src/cuda/memory.cpp
  src/cuda/pins.cpp
  src/cuda/segment.cpp
  src/dlpack.cpp
  src/housekeeper.cpp
  src/ledger.cpp
  src/meta/converter.cpp
  src/meta/plans.cpp
  src/meta/storages.cpp
  src/meta/tensors.cpp
  src/names.cpp
  src/new_segment.cpp
  src/pack.cpp
  src/private_pages.cpp
  src/rebuild.cpp
  src/sealed.cpp
  src/storage.cpp
  src/survey.cpp
  src/tensor.cpp
  src/tickets.cpp
  src/transport.cpp
  src/unpack.cpp
  src/value.cpp
  src/views.cpp)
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
  PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include;${PROJECT_SOURCE_DIR}/proto/include>")
target_include_directories(tensorbus_client SYSTEM PRIVATE "${DLPACK_INCLUDE_DIR}")
target_link_libraries(tensorbus_client PRIVATE tensorbus_allocator ${CMAKE_DL_LIBS})
# nodelete: its threads and its fork handlers must outlast a dlclose.
target_link_options(tensorbus_client PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map" LINKER:-z,nodelete)

add_library(tensorbus_files STATIC
  cli/aliasing.cpp
  cli/atomic_file.cpp
  cli/checksum.cpp
  cli/file_format.cpp
  cli/json_file.cpp
  cli/model_folder.cpp
  cli/safetensors.cpp
  cli/saved_name.cpp
  cli/shards.cpp
  cli/terminal.cpp
  cli/value_note.cpp
  cli/weight_files.cpp)
target_link_libraries(tensorbus_files PUBLIC tensorbus::client tensorbus_base nlohmann_json::nlohmann_json)

add_executable(tensorbus_cli
  cli/checkpoint.cpp
  cli/doctor.cpp
  cli/leaves.cpp
  cli/listing_commands.cpp
  cli/main.cpp
  cli/top.cpp)
set_target_properties(tensorbus_cli PROPERTIES OUTPUT_NAME tensorbus)
target_compile_definitions(tensorbus_cli PRIVATE TENSORBUS_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensorbus_cli PRIVATE tensorbus_files CLI11::CLI11)
