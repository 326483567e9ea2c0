find_package(iceoryx_posh REQUIRED)

add_executable(tensorbus_bench iceoryx.cpp main.cpp measure.cpp memory.cpp messages.cpp scale.cpp service.cpp)
set_target_properties(tensorbus_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(tensorbus_bench PRIVATE tensorbus_support iceoryx_posh::iceoryx_posh)
