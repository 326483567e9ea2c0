find_package(iceoryx_posh REQUIRED)

add_executable(tensorbus_bench iceoryx.cpp main.cpp measure.cpp memory.cpp messages.cpp round_trips.cpp scale.cpp
  service.cpp streams.cpp)
set_target_properties(tensorbus_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(tensorbus_bench PRIVATE tensorbus_support tensorbus_proto iceoryx_posh::iceoryx_posh)
